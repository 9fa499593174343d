from tailrace.service.cli import main

main(prog_name="tailrace")
