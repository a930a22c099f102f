apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: splitreel-ray
spec:
  rayVersion: "2.61.0"  # the image's
  authOptions:
    mode: token
  upgradeStrategy:
    type: Recreate  # or a new image would reach the server, and leave these pods on the old one

  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
      num-gpus: "0"
      node-manager-port: "6380"
      object-store-memory: "500000000"
      include-dashboard: "false"
      disable-usage-stats: "true"
    template:
      metadata:
        labels:
          splitreel/ray-node: "true"
      spec:
        enableServiceLinks: false
        automountServiceAccountToken: false
        securityContext: &pod-security
          runAsNonRoot: true
          fsGroup: 10001
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray
            image: splitreel
            ports:
              - {name: gcs-server, containerPort: 6379}
            resources:
              requests: {cpu: "1", memory: 4Gi}
              limits: {memory: 4Gi}
            # KubeRay's own probes ask an HTTP agent that only ray[default] has, and would kill every pod.
            readinessProbe: &raylet
              tcpSocket: {port: 6380}
            livenessProbe: &raylet-patiently
              tcpSocket: {port: 6380}
              failureThreshold: 30
            securityContext: &container-security
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}

  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 0
      maxReplicas: 512
      rayStartParams:
        node-manager-port: "6380"
        object-store-memory: "2000000000"
      template:
        metadata:
          labels:
            splitreel/ray-node: "true"
        spec:
          enableServiceLinks: false
          automountServiceAccountToken: false
          shareProcessNamespace: true  # KubeRay replaces tini, so the pod's pause process reaps orphans
          securityContext: *pod-security
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray
              image: splitreel
              env:
                # The splitreel command sets this for itself, but here Ray starts the workers.
                - {name: PYTORCH_CUDA_ALLOC_CONF, value: "expandable_segments:True"}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: splitreel, key: hf-token, optional: true}
              resources:
                requests: {cpu: "4", memory: 32Gi, ephemeral-storage: 10Gi}  # compiled kernels, and Ray's logs
                limits: {nvidia.com/gpu: 1, memory: 32Gi}  # at least SPLITREEL_RANKS GPUs, and as many CPUs
              readinessProbe: *raylet
              livenessProbe: *raylet-patiently
              securityContext: *container-security
              volumeMounts:  # KubeRay adds /dev/shm
                - {name: models, mountPath: /cache/models}
                - {name: kernels, mountPath: /cache/kernels}
          volumes:
            # A volume for each pod, made and deleted with it. The largest download is 126 GB, which would not fit on
            # many nodes' own disks. An emptyDir there would get the pod evicted.
            - name: models
              ephemeral:
                volumeClaimTemplate:
                  spec:
                    accessModes: [ReadWriteOnce]
                    resources:
                      requests: {storage: 300Gi}
            - {name: kernels, emptyDir: {}}
