# serve run examples/cluster/serve.yaml, or as the serveConfigV2 of a KubeRay RayService.
http_options:
  host: 127.0.0.1 # On Kubernetes, 0.0.0.0, which needs api_key or no_api_key below.
  port: 8000
applications:
  - name: ropeway
    import_path: ropeway.cli.cluster:application
    route_prefix: /
    args: # The flags of `ropeway serve`.
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      threads: 1
      replicas: 1
      max_replicas: 2
      max_in_flight: 4
