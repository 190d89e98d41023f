from anvil.cli.main import main

main(prog_name="anvil")
