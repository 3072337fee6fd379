//! One rank's communicator: NCCL's, with a stream of its own and room to stage host slices.

use crate::cuda::{Context, Event, Stage, Stream};
use crate::nccl::Comm;
use crate::shape::{Shape, supports};
use crate::staging::{STAGE_BYTES, Staged, not_started};
use rallier_core::communicator::{Communicator, CommunicatorOptions, UniqueId};
use rallier_core::{Call, Collective, Device, DeviceCall, Error, MAX_RANKS};
use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::task::{self, Poll};

/// With this many calls unfinished on the device, the host waits before it enqueues another.
const MAX_UNFINISHED: usize = 1024;

pub struct NcclCommunicator {
    options: CommunicatorOptions,
    context: Context,
    /// None once it has been cancelled.
    live: Option<Live>,
    /// The first error.
    failure: Option<String>,
}

/// The fields are dropped in this order: NCCL stops, the stream drains, and its memory goes.
struct Live {
    comm: Arc<Comm>,
    activity: Activity,
    stream: Stream,
    stage: Stage,
    /// One for each stream-ordered call that has not been seen to finish, the oldest first.
    unfinished: VecDeque<Event>,
    spare_events: Vec<Event>,
}

enum Activity {
    Idle,
    Opening,
    Splitting {
        _child: Arc<Comm>,
    },
    /// A call for the caller's stream, which is to wait for the event.
    Enqueuing(rallier_core::Stream, Event),
    Staging(Staged),
    Closing,
}

impl NcclCommunicator {
    pub fn open(id: &UniqueId, options: CommunicatorOptions) -> io::Result<Self> {
        let Device::Cuda(ordinal) = options.device else {
            return Err(io::Error::other(format!(
                "NCCL cannot run on {}",
                options.device
            )));
        };
        let mut opened = Self::new(Context::of(ordinal)?, Comm::unmade()?, options)?;
        opened.attempt(|live| live.comm.join(id, options.rank, options.size))?;
        Ok(opened)
    }

    /// Everything is allocated here, because allocating can wait for other communicators' work.
    fn new(context: Context, comm: Arc<Comm>, options: CommunicatorOptions) -> io::Result<Self> {
        let CommunicatorOptions { rank, size, .. } = options;
        if rank >= size || size > MAX_RANKS {
            return Err(io::Error::other(format!(
                "there is no rank {rank} of {size}"
            )));
        }
        let _entered = context.enter()?;
        let live = Live {
            comm,
            activity: Activity::Opening,
            stream: Stream::new(context, options.high_priority)?,
            stage: Stage::new(context, STAGE_BYTES)?,
            unfinished: VecDeque::new(),
            spare_events: Vec::new(),
        };
        Ok(Self {
            options,
            context,
            live: Some(live),
            failure: None,
        })
    }

    /// Runs `act` in the device's context. An error is final.
    fn attempt<T>(&mut self, act: impl FnOnce(&mut Live) -> io::Result<T>) -> io::Result<T> {
        let outcome = match (&self.failure, &mut self.live) {
            (None, Some(live)) => self.context.enter().and_then(|_entered| act(live)),
            _ => Err(io::Error::other("the communicator was cancelled")),
        };
        outcome.map_err(|error| {
            io::Error::other(
                self.failure
                    .get_or_insert_with(|| error.to_string())
                    .clone(),
            )
        })
    }

    fn begin(&mut self, act: impl FnOnce(&mut Live) -> io::Result<Activity>) -> io::Result<()> {
        self.attempt(|live| {
            let Activity::Idle = live.activity else {
                return Err(io::Error::other("the communicator is busy, or closed"));
            };
            act(live).map(|activity| live.activity = activity)
        })
    }
}

impl Live {
    fn is_ready(&mut self) -> io::Result<bool> {
        if matches!(self.activity, Activity::Staging(_)) || !self.comm.is_ready()? {
            return Ok(false);
        }
        match std::mem::replace(&mut self.activity, Activity::Idle) {
            Activity::Enqueuing(callers, done) => {
                done.order(self.stream.lend(), callers)?;
                self.unfinished.push_back(done);
            }
            Activity::Closing => self.activity = Activity::Closing,
            _ => {}
        }
        Ok(self.unfinished()? < MAX_UNFINISHED)
    }

    fn unfinished(&mut self) -> io::Result<usize> {
        if !self.unfinished.is_empty() {
            while self
                .unfinished
                .front()
                .map_or(Ok(false), Event::has_passed)?
            {
                self.spare_events.extend(self.unfinished.pop_front());
            }
            // Afterwards, so that a call that ended in an error never counts as finished.
            self.comm.is_ready()?;
        }
        Ok(self.unfinished.len() + usize::from(matches!(self.activity, Activity::Enqueuing(..))))
    }
}

impl Collective for NcclCommunicator {
    fn rank(&self) -> usize {
        self.options.rank
    }

    fn size(&self) -> usize {
        self.options.size
    }

    fn start(&mut self, call: &mut Call<'_>) -> Result<(), Error> {
        let (rank, size) = (self.rank(), self.size());
        call.check(rank, size)?;
        if !supports(call.operation(), call.data_type(), call.reduction()) {
            return Err(Error::unsupported(call));
        }
        let staged = Staged::new(Shape::of_slices(call, rank, size), size);
        (self.begin(|_| Ok(Activity::Staging(staged)))).map_err(|_| Error::Backend)
    }

    fn poll_call(
        &mut self,
        cx: &mut task::Context<'_>,
        call: &mut Call<'_>,
    ) -> Poll<Result<(), Error>> {
        let done = self.attempt(|live| {
            let Activity::Staging(staged) = &mut live.activity else {
                return Err(not_started());
            };
            let done = staged.advance(call, &live.comm, &mut live.stage, &live.stream)?;
            if done {
                live.activity = Activity::Idle;
            }
            Ok(done)
        });
        if let Ok(false) = done {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(done.map(drop).map_err(|_| Error::Backend))
    }

    fn cancel(&mut self) {
        let _entered = self.context.enter();
        self.live = None;
    }
}

impl Communicator for NcclCommunicator {
    fn is_ready(&mut self) -> io::Result<bool> {
        self.attempt(Live::is_ready)
    }

    fn enqueue(&mut self, call: &DeviceCall<'_>) -> io::Result<()> {
        let (rank, size, context) = (self.rank(), self.size(), self.context);
        self.begin(|live| {
            call.check(rank, size).map_err(io::Error::other)?;
            if !supports(call.operation(), call.data_type(), call.reduction()) {
                return Err(io::Error::other("NCCL has no such reduction"));
            }
            let (shape, (output, input)) = (Shape::on_device(call, rank, size), call.buffers());
            let addresses = match shape.operation {
                rallier_core::Operation::Barrier => live.stage.addresses(),
                _ => (
                    output.start + shape.output_offset as u64,
                    input.unwrap_or(output).start + shape.input_offset as u64,
                ),
            };
            let event = live
                .spare_events
                .pop()
                .map_or_else(|| Event::new(context), Ok)?;
            event.order(call.stream(), live.stream.lend())?;
            live.comm
                .launch(&shape.or_barrier(), addresses, live.stream.lend())?;
            Ok(Activity::Enqueuing(call.stream(), event))
        })
    }

    fn unfinished(&mut self) -> io::Result<usize> {
        self.attempt(Live::unfinished)
    }

    fn split(
        &mut self,
        member: Option<(u32, CommunicatorOptions)>,
    ) -> io::Result<Option<Box<dyn Communicator>>> {
        let (context, mut child) = (self.context, None);
        self.begin(|live| {
            let (comm, mut key) = (Comm::unmade()?, 0);
            if let Some((_, options)) = member {
                child = Some(Box::new(Self::new(context, comm.clone(), options)?) as _);
                key = options.rank;
            }
            // Kept even if the split fails at once, since NCCL may have begun it.
            live.activity = Activity::Splitting {
                _child: comm.clone(),
            };
            live.comm
                .split(&comm, member.map(|(colour, _)| colour), key)?;
            Ok(Activity::Splitting { _child: comm })
        })?;
        Ok(child)
    }

    fn close(&mut self) -> io::Result<()> {
        self.begin(|live| live.comm.finalize().map(|()| Activity::Closing))
    }
}

impl Drop for NcclCommunicator {
    fn drop(&mut self) {
        self.cancel();
    }
}
