from attntune.cli.app import main

main()
