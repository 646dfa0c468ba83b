"""Moving large arrays between host and device memory a piece at a time.

| Module | Job |
| --- | --- |
| `limits` | the sizes from which each rewrite pays, and the dtypes that are known to be safe |
| `rows` | slices or updates an array where it is, so that only some rows cross |
| `parts` | splits a large region into independent parts |
| `chain` | makes each part wait for the one before it |
| `layers` | runs a part one layer at a time |
| `host_results` | splits work on host memory alone, where CUDA would copy its results |
| `steps`, `pipeline` | have a scan on CUDA fetch ahead, store behind and write in place |
| `origins` | makes a new array fit to be written in place |
| `order` | makes a write in place wait for the reads before it |
| `staging` | chooses the arrays that reach a callback in pieces |
| `pieces` | the primitives that read and write a piece of an array in host memory |
| `stacks` | moves whole the stacks that a scan cannot slice or fill |

A rewrite applies only to what it knows to be safe. It leaves all else whole, with a note for the
plan. `tests/memory/test_streaming_fuzz.py` compares the results with the unmarked program.
"""
