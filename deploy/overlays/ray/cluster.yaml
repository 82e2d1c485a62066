apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: vllm-graft-ray
spec:
  headGroupSpec:
    rayStartParams: {num-gpus: "0", disable-usage-stats: "true"}
    template:
      metadata:
        labels: {app.kubernetes.io/part-of: vllm-graft-ray}
      spec:
        containers:
          - name: head
            image: vllm-graft
            env: &token
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: vllm-graft, key: ray-token}
            resources:
              limits: {cpu: "2", memory: 4Gi}
  workerGroupSpecs:
    - groupName: ranks
      replicas: 1 # RANKS - 1
      minReplicas: 1
      maxReplicas: 7
      rayStartParams: {}
      template:
        metadata:
          labels: {app.kubernetes.io/part-of: vllm-graft-ray}
        spec:
          containers:
            - name: rank
              image: vllm-graft
              env: *token
              resources:
                limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: 1}
              volumeMounts:
                - {name: model, mountPath: /model, readOnly: true}
          volumes:
            - name: model
              persistentVolumeClaim: {claimName: vllm-graft-model, readOnly: true}
---
# The ranks trust whoever reaches them, so only the API's port is open to others.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vllm-graft-ray
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: vllm-graft-ray}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: vllm-graft-ray}
    - ports:
        - port: 8000
