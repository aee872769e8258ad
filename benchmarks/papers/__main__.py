"""The papers' results: run what is missing, then write the tables and figures of its README.

python -m benchmarks.papers                     # everything; stop it and start it again at will
python -m benchmarks.papers essay --jobs 2
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from benchmarks.papers import comparison, essay, number_of_tasks, page, plateau, sinc
from benchmarks.papers.runs import work

STUDIES = {
    "comparison": comparison,
    "plateau": plateau,
    "essay": essay,
    "sinc": sinc,
    "tasks": number_of_tasks,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("studies", nargs="*", help=f"some of: {' '.join(STUDIES)}")
    parser.add_argument("--jobs", type=int, default=1, help="processes, of one thread each")
    options = parser.parse_args()
    if unknown := set(options.studies) - set(STUDIES):
        parser.error(f"there is no study {min(unknown)!r}")
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for name in options.studies or STUDIES:
            list(pool.map(work, STUDIES[name].jobs()))
            page.write(STUDIES[name].results())


if __name__ == "__main__":
    main()
