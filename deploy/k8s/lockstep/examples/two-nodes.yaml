# Llama 3.3 70B as one replica over two nodes, each with four GPUs of 40 GB or more.
# It needs the LeaderWorkerSet controller.
model:
  id: meta-llama/Llama-3.3-70B-Instruct
backend: cuda
shards: 8
hosts: 2
resources:
  requests: {cpu: 8, memory: 32Gi}
  limits: {memory: 32Gi}
hfToken:
  existingSecret: hf-token
cache:
  kind: shared
  size: 200Gi
