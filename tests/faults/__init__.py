"""The fault suite, which docs/faults.md describes.

`cluster` runs the servers and processes, `workload` writes rows and their journal, `injectors` and the modules
below define the faults, and `checker` compares the topics with the journal. `suite` combines them.
"""

from . import idempotent as idempotent
from . import partitioning as partitioning
from . import repairs as repairs  # The import registers its faults.
