resources: [../../base]
images:
  - {name: vllm-graft, newTag: xpu}
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: vllm-graft}
      spec:
        template:
          spec:
            # A runtime with device_ownership_from_security_context hands the card to this user.
            # With any other, add the host's render group under supplementalGroups.
            securityContext: {runAsUser: 10001, runAsGroup: 10001}
            containers:
              - name: server
                resources:
                  requests: {cpu: "4", memory: 24Gi}
                  limits: {gpu.intel.com/i915: 1} # gpu.intel.com/xe under the xe kernel driver
