from a5_operator.cli.main import main

main()
