from dflash_plugin.cli import main

raise SystemExit(main())
