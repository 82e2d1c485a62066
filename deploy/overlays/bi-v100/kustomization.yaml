resources: [../../base]
images:
  - {name: vllm-graft, newTag: bi-v100}
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: vllm-graft}
      spec:
        template:
          spec:
            securityContext: {runAsNonRoot: false}
            containers:
              - name: server
                env:
                  - {name: RANKS, value: "4"}
                resources:
                  requests: {cpu: "8", memory: 64Gi}
                  limits: {iluvatar.com/gpu: 4}
