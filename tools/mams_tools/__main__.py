from mams_tools.cli import main

main()
