from haloconv.cli import main

main()
