from sifman.cli.main import main

main()
