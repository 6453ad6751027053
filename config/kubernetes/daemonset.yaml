# docs/kubernetes.md says what to fill in, and how to make the secret kvd-cluster-key.
apiVersion: v1
kind: ConfigMap
metadata:
  name: kvd
data:
  # POD_IP is replaced when the container starts.
  kvd.toml: |
    [store]
    memory = "32GiB"
    disk = "200GiB"
    disk_dir = "/var/lib/kvd"

    [http]
    listen = "POD_IP:9420"

    [peer]
    listen = "POD_IP:7420"
    key_file = "/etc/kvd/key/cluster.key"
    allow = ["10.244.0.0/16"]  # the cluster's pod network

    # [cluster]
    # directory = "valkey://valkey:6379"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kvd
spec:
  selector:
    matchLabels: {app: kvd}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}  # a node's directories take one daemon at a time
  template:
    metadata:
      labels: {app: kvd}
    spec:
      runtimeClassName: nvidia
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 45  # to drain, and to write what has not reached the disk
      securityContext:
        runAsUser: 0      # the kubelet makes host directories for root
        runAsGroup: 7420  # the sockets' group
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: kvd
          image: registry.example.com/kvd:0.3.0
          command:
            - sh
            - -c
            - sed "s/POD_IP/$POD_IP/" /etc/kvd/config/kvd.toml > /tmp/kvd.toml && exec kvd serve --config /tmp/kvd.toml
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: KVD_RUNTIME_DIR, value: /run/kvd}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}  # sees every GPU, and claims none
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
          ports:
            - {name: control, containerPort: 7420}
            - {name: lanes, containerPort: 7421}
            - {name: metrics, containerPort: 9420}
          resources:
            requests: {cpu: "2", memory: 40Gi}
            limits: {memory: 40Gi}  # store.memory, the index, and any engine's cache on the CPU
          startupProbe:
            exec: {command: [kvd, health, --timeout, "5"]}
            periodSeconds: 2
            timeoutSeconds: 8
            failureThreshold: 60
          livenessProbe:
            exec: {command: [kvd, health, --timeout, "5"]}
            periodSeconds: 10
            timeoutSeconds: 8
            failureThreshold: 3
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 8
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: sockets, mountPath: /run/kvd}
            - {name: store, mountPath: /var/lib/kvd}
            - {name: config, mountPath: /etc/kvd/config, readOnly: true}
            - {name: key, mountPath: /etc/kvd/key, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: sockets
          hostPath: {path: /run/kvd, type: DirectoryOrCreate}
        - name: store
          hostPath: {path: /var/lib/kvd, type: DirectoryOrCreate}
        - name: config
          configMap: {name: kvd}
        - name: key
          secret: {secretName: kvd-cluster-key, defaultMode: 0400}
        - name: tmp
          emptyDir: {}
