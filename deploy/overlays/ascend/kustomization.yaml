resources: [../../base]
images:
  - {name: vllm-graft, newTag: ascend}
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
                # A pod's command replaces the image's entry point, which would have loaded CANN.
                command:
                  - bash
                  - -c
                  - >-
                    . /usr/local/Ascend/ascend-toolkit/set_env.sh &&
                    . /usr/local/Ascend/nnal/atb/set_env.sh &&
                    exec vllm-graft serve "$@"
                  - vllm-graft
                env:
                  - {name: VLLM_USE_V2_MODEL_RUNNER, value: "1"}
                  - {name: VLLM_ASCEND_ENABLE_NZ, value: "0"} # as the plugin's release notes advise for 16-bit weights
                resources:
                  requests: {cpu: "8", memory: 32Gi}
                  limits: {huawei.com/Ascend910: 1} # set this to the name that your device plugin offers
