resources: [../../base]
images:
  - {name: vllm-graft, newTag: nvidia}
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: vllm-graft}
      spec:
        template:
          spec:
            containers:
              - name: server
                resources:
                  requests: {cpu: "4", memory: 24Gi}
                  limits: {nvidia.com/gpu: 1}
