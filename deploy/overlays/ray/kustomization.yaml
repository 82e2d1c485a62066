# The server's pod joins a KubeRay cluster as rank 0. Each worker pod is one more rank.
resources: [../nvidia, cluster.yaml]
images:
  - {name: vllm-graft, newTag: nvidia}
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: vllm-graft}
      spec:
        template:
          metadata:
            labels: {app.kubernetes.io/part-of: vllm-graft-ray}
          spec:
            containers:
              - name: server
                command:
                  - sh
                  - -ec
                  - |
                    ray start --address "$RAY_ADDRESS" --node-ip-address "$VLLM_HOST_IP" --num-gpus 1
                    exec vllm-graft serve "$@" --distributed-executor-backend ray
                  - sh
                env:
                  - {name: RANKS, value: "2"}
                  - {name: RAY_ADDRESS, value: "vllm-graft-ray-head-svc:6379"}
                  - {name: RAY_AUTH_MODE, value: token}
                  - name: RAY_AUTH_TOKEN
                    valueFrom:
                      secretKeyRef: {name: vllm-graft, key: ray-token}
                  - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                  - name: VLLM_HOST_IP
                    valueFrom:
                      fieldRef: {fieldPath: status.podIP}
