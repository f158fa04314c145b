# Llama 3.3 70B with an 8B draft model on eight GPUs of 40 GB or more, behind a Gateway.
model:
  id: meta-llama/Llama-3.3-70B-Instruct
  draft: meta-llama/Llama-3.1-8B-Instruct
backend: cuda
shards: 8
env:
  SPECULATE: 4
  MAX_BATCH_SIZE: 32
resources:
  requests: {cpu: 16, memory: 64Gi}
  limits: {memory: 64Gi}
hfToken:
  existingSecret: hf-token
apiKey:
  existingSecret: api-key
cache:
  kind: ephemeral
  size: 200Gi
gateway:
  enabled: true
  parentRefs:
    - name: gateway
  hostnames: [llm.example.com]
  grpcHostnames: [llm-grpc.example.com]
