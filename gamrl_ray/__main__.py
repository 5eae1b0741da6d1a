from gamrl_ray.cli.main import main

raise SystemExit(main())
