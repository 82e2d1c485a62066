apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm-graft
spec:
  replicas: 1
  strategy: {type: Recreate} # a second pod would wait for the first one's cards
  progressDeadlineSeconds: 2400
  selector:
    matchLabels: &labels {app.kubernetes.io/name: vllm-graft}
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # a service named vllm would set VLLM_PORT
      terminationGracePeriodSeconds: 600 # SIGTERM lets running requests finish
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: vllm-graft
          command: [vllm-graft, serve]
          args:
            - /model
            - --served-model-name=llm
            - --host=0.0.0.0
            - --tensor-parallel-size=$(RANKS)
            - --gpu-memory-utilization=0.95
            - --max-num-seqs=16
          env:
            - {name: RANKS, value: "1"}
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: vllm-graft, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: &health {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe: {httpGet: *health, timeoutSeconds: 20}
          # /health does not wait for a step, however long a prefill takes.
          livenessProbe: {httpGet: *health, periodSeconds: 30, timeoutSeconds: 20, failureThreshold: 6}
          securityContext:
            allowPrivilegeEscalation: false
          volumeMounts:
            - {name: model, mountPath: /model, readOnly: true}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: model
          persistentVolumeClaim: {claimName: vllm-graft-model, readOnly: true}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm-graft
spec:
  type: ClusterIP
  selector: {app.kubernetes.io/name: vllm-graft}
  ports:
    - {name: http, port: 8000, targetPort: http}
