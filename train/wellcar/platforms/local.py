"""A shell or `docker run`: everything comes from the command line, and from a launcher if there is one."""

from collections.abc import Mapping

from wellcar.platforms.platform import Platform, launched_cluster


def detect(environ: Mapping[str, str]) -> bool:
    return True


def read(environ: Mapping[str, str]) -> Platform:
    return Platform("local", cluster=launched_cluster(environ), attended=True)
