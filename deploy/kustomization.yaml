resources: [overlays/bi-v100]
