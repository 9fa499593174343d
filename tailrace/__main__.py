from tailrace.service.cli.main import main

main(prog_name="tailrace")
