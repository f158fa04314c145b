# Llama 3.3 70B on all 24 NeuronCores of an inf2.48xlarge.
model:
  id: meta-llama/Llama-3.3-70B-Instruct
backend: neuron
shards: 24
nodeSelector:
  node.kubernetes.io/instance-type: inf2.48xlarge
env:
  MAX_TOTAL_TOKENS: 8192
  MAX_BATCH_SIZE: 8
resources:
  requests: {cpu: 96, memory: 512Gi}
  limits: {memory: 512Gi}
hfToken:
  existingSecret: hf-token
# The first start compiles the model. Later ones find the result on the volume.
probes:
  startupSeconds: 10800
cache:
  kind: shared
  size: 300Gi
