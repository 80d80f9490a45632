import sys

from .eras import ERAS
from .options import parse


def main(era: str = "upstream", backend: str = "cpu", fault: str = "") -> None:
    """The arguments are what a build fixes."""
    options = parse(sys.argv[1:], ERAS[era].is_late)
    # Half of all runs only ask for --help, which needs none of this.
    from .main import serve

    serve(options, ERAS[era], backend, fault)


if __name__ == "__main__":
    main()
