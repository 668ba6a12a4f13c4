"""Where each number lies in a gauge, counted in words from its start."""

#: The words that seldom change. HAS_FAILED says whether the last try to start the process did.
IS_READY, PID, BADGE, RESTARTS, HAS_FAILED, FAILED_STARTS, ROWS_USED, IS_ENDING = range(8)
#: Calls that have begun and not ended, but for streams; streams; calls ended; and clocks in use.
RUNNING, STREAMS, FINISHED, TICKING = range(8, 12)
ADDRESS, ADDRESS_WORDS = 16, 64

#: A clock times one piece of work. It has its start, its method's row, and whether it is gentle.
CLOCKS, CLOCK_WORDS, CLOCK_COUNT = ADDRESS + ADDRESS_WORDS, 3, 256

#: A row has a method's name, its counts, its shortest and longest times, and a histogram.
NAME_WORDS = 16
CALLS, ERRORS, LEAST, MOST, BUCKETS = range(NAME_WORDS, NAME_WORDS + 5)
#: Bucket n starts at 2 ** ((n - BUCKET_OF_A_SECOND) / BUCKETS_PER_DOUBLING) seconds.
BUCKET_COUNT, BUCKET_OF_A_SECOND, BUCKETS_PER_DOUBLING = 132, 84, 4
ROWS, ROW_WORDS, ROW_COUNT = CLOCKS + CLOCK_WORDS * CLOCK_COUNT, BUCKETS + BUCKET_COUNT, 64
#: The row of the calls that found no method, or no row to spare.
OTHER = 0
#: In place of a row, for a request that the statistics leave out.
UNCOUNTED = -1

#: For each seat, its count of calls. After those, for each seat, when it last showed life.
LOADS = ROWS + ROW_WORDS * ROW_COUNT
