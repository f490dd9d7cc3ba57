"""Loading this file puts the project's top folder on the import path. The task itself is further down."""

from pathlib import Path

from wellcar.tasks.catalogue import task_class

Line = task_class(str(Path(__file__).parent / 'tasks/line.py:Line'))
