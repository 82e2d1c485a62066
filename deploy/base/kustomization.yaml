resources: [server.yaml]
