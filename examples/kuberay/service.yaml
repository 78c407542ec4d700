# A CPU-only RayService. Build an image with Berth and its ray extra, and name it below.
# The key comes from: kubectl create secret generic berth --from-literal=key=...
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: berth
spec:
  serveConfigV2: |
    applications:
      - name: berth
        import_path: berth.ray:build_app
        args:
          wait_for_nodes: true
          ray_seconds: 600
          models:
            - source: HuggingFaceTB/SmolLM2-135M-Instruct
              name: small
              threads: 2
              min_replicas: 1
              max_replicas: 4
  rayClusterConfig:
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        disable-usage-stats: "true"
      template:
        spec:
          containers:
            - name: head
              image: berth-ray:latest
              env:
                - name: BERTH_API_KEY
                  valueFrom:
                    secretKeyRef: {name: berth, key: key}
              resources:
                limits: {cpu: "2", memory: 4Gi}
    workerGroupSpecs:
      - groupName: cpus
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: berth-ray:latest
                resources:
                  limits: {cpu: "2", memory: 8Gi}
