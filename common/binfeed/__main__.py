"""`python -m binfeed`, which is the `binfeed` command."""

from binfeed.cli.main import main

if __name__ == "__main__":
    main()
