# A small model on two replicas, for any cluster.
model:
  id: HuggingFaceTB/SmolLM2-135M-Instruct
replicas: 2
resources:
  requests: {cpu: 2, memory: 4Gi}
  limits: {cpu: 2, memory: 4Gi}
