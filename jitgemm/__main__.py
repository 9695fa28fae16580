from jitgemm.cli import main

main()
