from vllm_graft.cli import main

raise SystemExit(main())
