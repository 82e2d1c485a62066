ARG BASE=harbor.4pd.io/modelhubxc/enginex-iluvatar/bi100-3.2.3-x86-ubuntu20.04-py3.10-poc-llm-infer:v1.2.3
FROM ${BASE}
# Root only where the device needs it, or may: we cannot check who can open a BI-V100 or an Ascend NPU.
ARG RUN_AS=root
ARG PIP_INDEX_URL
ARG PIP_EXTRA_INDEX_URL

COPY . /opt/vllm-graft
RUN sh /opt/vllm-graft/deploy/install.sh && vllm-graft check

LABEL org.opencontainers.image.title="vllm-graft" \
      org.opencontainers.image.description="A patched vLLM that serves current models" \
      org.opencontainers.image.licenses="Apache-2.0"
USER ${RUN_AS}
EXPOSE 8000
HEALTHCHECK --start-period=20m --timeout=20s \
    CMD ["python3", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); exit(c.getresponse().status != 200)"]
CMD ["vllm-graft", "serve", "/model", "--served-model-name", "llm"]
