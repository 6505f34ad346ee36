from grounding.cli.main import main

main()
