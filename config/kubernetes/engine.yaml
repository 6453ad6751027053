# An engine that uses its node's daemon. Its image is vLLM's, with kvd installed: see docs/kubernetes.md.
apiVersion: v1
kind: Pod
metadata:
  name: engine
spec:
  runtimeClassName: nvidia
  automountServiceAccountToken: false
  securityContext:
    supplementalGroups: [7420]  # may reach the daemon's sockets
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: vllm
      image: registry.example.com/vllm-with-kvd:0.3.0
      command: [vllm, serve, Qwen/Qwen3-8B, --kv-transfer-config]
      args:
        - >-
          {"kv_connector": "KvdConnector", "kv_connector_module_path": "kvd.connector",
          "kv_role": "kv_both", "kv_load_failure_policy": "recompute"}
      env:
        - {name: KVD_RUNTIME_DIR, value: /run/kvd}
      ports:
        - {name: http, containerPort: 8000}
      resources:
        limits: {nvidia.com/gpu: 1}
      readinessProbe:
        httpGet: {path: /health, port: http}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: sockets, mountPath: /run/kvd, readOnly: true}
        - {name: shm, mountPath: /dev/shm}  # for vLLM's own processes
  volumes:
    - name: sockets
      hostPath: {path: /run/kvd, type: DirectoryOrCreate}
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: 2Gi}
