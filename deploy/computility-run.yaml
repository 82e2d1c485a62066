concurrency: 1
command:
  - python3
  - -m
  - vllm.entrypoints.openai.api_server
  - --model
  - /model
  - --served-model-name
  - llm
  - --host
  - 0.0.0.0
  - --max-model-len
  - "262144"
  - --gpu-memory-utilization
  - "0.95"
  - --trust-remote-code
  - -tp
  - "4"
  - --max-num-seqs
  - "1"
  - --disable-log-requests
  - --disable-frontend-multiprocessing
  - --max-num-batched-tokens
  - "16384"
  - --enable-chunked-prefill
  - --max-seq-len-to-capture
  - "32768"
  - --enable-auto-tool-choice
  - --tool-call-parser
  - qwen3_coder
  - --reasoning-parser
  - qwen3
  - --enable-prefix-caching
env:
  - name: VLLM_ENGINE_ITERATION_TIMEOUT_S
    value: "3600"
