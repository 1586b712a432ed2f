from cnpg_nstance.cli import main

main()
