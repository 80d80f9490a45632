from ds4ctl.cli.main import main

main()
