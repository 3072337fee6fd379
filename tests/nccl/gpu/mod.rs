//! These use only the real interfaces. With `NCCL_HOSTID` set, three ranks share one device.
//! Otherwise each device has one rank, up to four.

mod calls;
mod failures;
mod reductions;

use crate::cuda::device_count;
use crate::support::Job;

fn size() -> usize {
    std::env::var_os("NCCL_HOSTID").map_or_else(|| device_count().min(4), |_| 3)
}

fn job() -> Job {
    Job::new(size()).backend(&crate::stand_in::nccl())
}
