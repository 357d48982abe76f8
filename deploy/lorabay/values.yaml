# Required: your build of the Dockerfile, such as registry.example.com/lorabay:0.2.0
image: ""
imagePullSecrets: []
# Required: a Hub id, s3://bucket/prefix, or a directory on one of the volumes
model: ""
# More flags of `lorabay serve`, such as --adapter-memory-fraction=0.2
args: []
env: []

replicas: 1
# The default starts a new pod before it stops an old one, and so needs room for one more. With a
# ReadWriteOnce registry, it stops the old pod first.
strategy: {}
# "::" on an IPv6 cluster
hostname: 0.0.0.0
port: 3000
serviceType: ClusterIP

# Each listed key of this Secret becomes an environment variable. If one is missing, no pod starts.
secret:
  name: ""
  keys: [LORABAY_API_KEY, LORABAY_ADMIN_KEY]
# Unless `secret`, `env` or `args` gives an API key, the chart generates keys and keeps them across
# upgrades. With this it generates none, and whoever can reach the Service can use the model.
allowAnonymous: false

# A Secret whose entry `key` is the file for --tenants. Running pods follow changes to it.
tenants:
  secretName: ""
  key: tenants.json

# On a CPU, the limits also set the number of threads and the device memory.
resources:
  limits:
    cpu: 4
    memory: 16Gi

gpu:
  # The GPUs for each replica. More than one split the model by tensor parallelism.
  count: 0
  resource: nvidia.com/gpu
  # /dev/shm, for NCCL. What is used of it counts against the memory limit.
  sharedMemory: 2Gi

# The time that a pod has to download and load the model.
startupTimeoutSeconds: 1800
shutdown:
  # A terminating pod keeps serving for this long, while Services and gateways stop routing to it.
  delaySeconds: 5
  # Its running requests then have this long to finish.
  timeoutSeconds: 30

# Where uploads, loads and unloads are stored, so that they outlast the pods and reach every replica.
registry:
  # If false, the server refuses uploads, and a load reaches only one pod.
  enabled: true
  # s3://bucket/prefix, in place of the volume that the values below describe. Give the pods the
  # AWS_* variables by `secret` and `env`, or a role by `serviceAccountName`.
  s3: ""
  # If empty, the chart claims a volume and keeps it after an uninstall.
  existingClaim: ""
  storageClass: ""
  # By default, a new claim is ReadWriteOnce for one replica and ReadWriteMany for several. It
  # cannot be changed later, so set ReadWriteMany if you will add replicas.
  accessMode: ""
  # By default 100Gi for a new claim, while an existing one keeps its size.
  size: ""
# A claim with adapter directories, mounted read-only at /adapters
adapterClaim: ""
# A claim that keeps downloaded models from one pod to the next
cacheClaim: ""
volumes: []
volumeMounts: []

serviceAccountName: ""
runtimeClassName: ""
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}

# An InferencePool of the Gateway API Inference Extension, that project's endpoint picker, and an
# HTTPRoute. The picker needs --public-metrics, so the pods then show the names of the operator's
# adapters on /metrics without a key.
inferencePool:
  enabled: false
  # The Gateways that the HTTPRoute attaches to, such as [{name: my-gateway}], and its host names.
  parentRefs: []
  hostnames: []
  # While the picker is down, FailOpen lets the gateway choose a pod, and FailClose refuses.
  failureMode: FailOpen
  # Set this if the gateway is Istio's. It adds the DestinationRule without which Istio cannot reach
  # the picker, which serves TLS with a self-signed certificate.
  istio: false
  picker:
    # The picker's flags, configuration and Role are written for v1.5.0. Since v1.6.0 it is
    # developed as llm-d-router, so compare them with that project's chart before you use its image.
    # The extension's `lwepp` image is meant for conformance tests, and does not replace the picker.
    image: registry.k8s.io/gateway-api-inference-extension/epp:v1.5.0
    # Each scores a pod from 0 to 1, and the highest weighted sum wins.
    scorers:
      lora-affinity-scorer: 3
      queue-scorer: 2
      kv-cache-utilization-scorer: 2
      prefix-cache-scorer: 1
    resources:
      requests:
        cpu: 500m
        memory: 512Mi
