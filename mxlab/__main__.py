from mxlab.cli import main

main()
