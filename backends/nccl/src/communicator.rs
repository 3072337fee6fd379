//! One rank's communicator: NCCL's, with a stream of its own and room to stage host slices.

use crate::cuda::{Context, Event, Stage, Stream};
use crate::nccl::Comm;
use crate::shape::{Shape, supports};
use crate::staging::{STAGE_BYTES, Staged, not_started};
use rallier_core::communicator::{Communicator, CommunicatorOptions, HostBytes, UniqueId};
use rallier_core::{Call, Collective, Device, DeviceBuffer, DeviceCall, Error, MAX_RANKS};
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
    /// This many bytes are on their way between the caller's device memory and the stage.
    Copying(usize),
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
        let is_polled = matches!(self.activity, Activity::Staging(_) | Activity::Copying(_));
        if is_polled || !self.comm.is_ready()? {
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
        let mut passed = 0;
        while (self.unfinished.get(passed)).map_or(Ok(false), Event::has_passed)? {
            passed += 1;
        }
        // Afterwards, and not while NCCL is busy: when its work fails, it aborts the kernels
        // before it shows the error.
        if !self.unfinished.is_empty() && self.comm.is_ready()? {
            self.spare_events.extend(self.unfinished.drain(..passed));
        }
        Ok(self.unfinished.len() + usize::from(matches!(self.activity, Activity::Enqueuing(..))))
    }

    /// An event that has ordered this communicator's stream after the work on `callers`.
    fn follow(&mut self, context: Context, callers: rallier_core::Stream) -> io::Result<Event> {
        // The library has asked already, but a capture may have begun since.
        if context.is_capturing(callers)? {
            return Err(io::Error::other(
                "a graph capture began on the stream of a call",
            ));
        }
        let event = (self.spare_events.pop()).map_or_else(|| Event::new(context), Ok)?;
        event.order(callers, self.stream.lend())?;
        Ok(event)
    }

    fn copy(
        &mut self,
        context: Context,
        host: HostBytes<'_>,
        device: DeviceBuffer<u8>,
        callers: rallier_core::Stream,
    ) -> io::Result<usize> {
        // An earlier call's error would otherwise go unseen, while the stream waits behind it.
        self.comm.is_ready()?;
        let Some(stage) = self.stage.host()? else {
            return Ok(0);
        };
        let length = match &host {
            HostBytes::Source(host) => host.len(),
            HostBytes::Target(host) => host.len(),
        };
        let bytes = length.min(device.len()).min(stage.len());
        let piece = device.get(0..bytes).ok_or_else(not_started)?;
        match (&self.activity, host) {
            (&Activity::Copying(begun), host) if begun == bytes => {
                if let HostBytes::Target(host) = host {
                    host[..bytes].copy_from_slice(&stage[..bytes]);
                }
                self.activity = Activity::Idle;
                return Ok(bytes);
            }
            (Activity::Idle, host) => {
                if let HostBytes::Source(host) = host {
                    stage[..bytes].copy_from_slice(&host[..bytes]);
                }
                let event = self.follow(context, callers)?;
                self.spare_events.push(event);
                match host {
                    HostBytes::Source(_) => self.stage.upload(piece, &self.stream)?,
                    HostBytes::Target(_) => self.stage.download(piece, &self.stream)?,
                }
            }
            _ => return Err(not_started()),
        }
        self.activity = Activity::Copying(bytes);
        Ok(0)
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
        if !call.is_basic() || !supports(call.operation(), call.data_type(), call.reduction()) {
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
        self.enqueue_group(std::slice::from_ref(call)).map(drop)
    }

    fn enqueue_group(&mut self, calls: &[DeviceCall<'_>]) -> io::Result<usize> {
        let (rank, size, context) = (self.rank(), self.size(), self.context);
        let stream = calls.first().ok_or(io::ErrorKind::InvalidInput)?.stream();
        self.begin(|live| {
            let describe = |call: &DeviceCall<'_>| {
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
                Ok((shape.or_barrier(), addresses))
            };
            let group: Vec<_> = calls.iter().map(describe).collect::<io::Result<_>>()?;
            let event = live.follow(context, stream)?;
            live.comm.launch(&group, live.stream.lend())?;
            Ok(Activity::Enqueuing(stream, event))
        })?;
        Ok(calls.len())
    }

    fn unfinished(&mut self) -> io::Result<usize> {
        self.attempt(Live::unfinished)
    }

    fn is_capturing(&mut self, stream: rallier_core::Stream) -> io::Result<bool> {
        let context = self.context;
        self.attempt(|_| context.is_capturing(stream))
    }

    fn copy(
        &mut self,
        host: HostBytes<'_>,
        device: DeviceBuffer<u8>,
        stream: rallier_core::Stream,
    ) -> io::Result<usize> {
        let context = self.context;
        self.attempt(|live| live.copy(context, host, device, stream))
    }

    fn split(
        &mut self,
        member: Option<(u32, CommunicatorOptions)>,
    ) -> io::Result<Option<Box<dyn Communicator>>> {
        let (context, rank, mut child) = (self.context, self.rank(), None);
        self.begin(|live| {
            // NCCL crashes if a split fails on a rank with no colour. So such a rank gets a
            // communicator of its own, which goes when the split ends.
            let (comm, mut colour, mut key) = (Comm::unmade()?, MAX_RANKS + rank, 0);
            if let Some((shared, options)) = member {
                child = Some(Box::new(Self::new(context, comm.clone(), options)?) as _);
                (colour, key) = (shared as usize, options.rank);
            }
            // Kept even if the split fails at once, since NCCL may have begun it.
            live.activity = Activity::Splitting {
                _child: comm.clone(),
            };
            live.comm.split(&comm, colour, key)?;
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
