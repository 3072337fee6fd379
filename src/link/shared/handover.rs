//! Passes memory files between the ranks of a host, on the control thread, over a connection on
//! which the job's secret was proved.

use super::{HostRanks, Segment, arena};
use crate::link::connector::{LinkReply, LinkRequest};
use crate::link::{Lane, LinkTable};
use crate::net::{Connection, DialError, Hello, Route};
use crate::runtime::control;
use crate::sys::{limits::Limit, process::Private};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use smol::{Task, Timer};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

const PAUSE: Duration = Duration::from_millis(2);
/// How often a dial that broke off is tried again.
const RETRIES: usize = 8;

/// A memory file that a forked child does not keep alive.
pub(crate) struct File(#[allow(dead_code)] Private, OwnedFd);

impl File {
    pub fn new(file: OwnedFd) -> Self {
        Self(Private::new(file.as_fd()), file)
    }
}

impl AsFd for File {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.1.as_fd()
    }
}

/// Answers a request for [`Lane::Segment`] or [`Lane::Buffers`].
pub(in crate::link) async fn serve(
    table: &LinkTable,
    lane: Lane,
    peer: Connection,
) -> io::Result<()> {
    let (segment, buffers);
    let file = match lane {
        Lane::Segment => {
            segment = table.segment_file();
            if let Some(limit) = segment.as_ref().err().and_then(Limit::behind) {
                // The peer is to hear of it as the gang's failure, and not as its link's.
                table.health.reach_limit(limit);
                return peer.send(&LinkReply::NotYet).await;
            }
            segment
                .as_ref()
                .map(AsFd::as_fd)
                .map_err(io::Error::to_string)
        }
        _ => {
            buffers = arena::file();
            buffers
                .as_ref()
                .map(AsFd::as_fd)
                .ok_or("it has no shared buffer".into())
        }
    };
    let file = match file {
        Ok(file) => file,
        Err(reason) => return peer.send(&LinkReply::Refused(reason)).await,
    };
    peer.send(&LinkReply::Open).await?;
    let send = |socket: BorrowedFd<'_>| {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, files) = (SendAncillaryBuffer::new(&mut space), [file]);
        control.push(SendAncillaryMessage::ScmRights(&files));
        rustix::net::sendmsg(
            socket,
            &[IoSlice::new(&[0])],
            &mut control,
            SendFlags::NOSIGNAL,
        )
    };
    peer.socket()
        .write_with(|socket| Ok(send(socket.as_fd())?))
        .await
        .map(drop)
}

fn receive(socket: BorrowedFd<'_>) -> io::Result<File> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, mut byte) = (RecvAncillaryBuffer::new(&mut space), [0]);
    let into = &mut [IoSliceMut::new(&mut byte)];
    let received = rustix::net::recvmsg(socket, into, &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let file = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(mut files)) => files.next(),
        _ => None,
    };
    file.map(File::new)
        .ok_or_else(|| match received.flags.contains(ReturnFlags::CTRUNC) {
            true => rustix::io::Errno::MFILE.into(),
            false => io::ErrorKind::UnexpectedEof.into(),
        })
}

/// Asks the gang's rank `peer` for the file of `lane`, until the task is dropped.
pub(super) fn fetch(table: &LinkTable, lane: Lane, peer: usize) -> Task<io::Result<File>> {
    let (members, backend) = (table.members.clone(), String::new());
    let request = LinkRequest {
        gang: members.id,
        lane,
        backend,
    };
    control::spawn(async move {
        let roster = members.roster.as_ref().ok_or(io::ErrorKind::NotConnected)?;
        let mut retries = 0;
        loop {
            let answered = async {
                let connection = roster
                    .dial(members.job_ranks[peer], Route::Unix, Hello::Link)
                    .await?;
                connection.send(&request).await?;
                Ok::<_, DialError>((connection.recv().await?, connection))
            };
            match answered.await {
                Ok((LinkReply::Open, peer)) => {
                    return peer
                        .socket()
                        .read_with(|socket| receive(socket.as_fd()))
                        .await;
                }
                Ok((LinkReply::Refused(reason), _)) => return Err(io::Error::other(reason)),
                Ok(_) => {}
                Err(error) if error.is_absence() || retries == RETRIES => {
                    return Err(error.into_io());
                }
                Err(_) => retries += 1,
            }
            Timer::after(PAUSE).await;
        }
    })
}

/// Joins the segment that the host's first rank makes.
pub(crate) async fn join(table: Arc<LinkTable>, host: HostRanks) -> io::Result<Segment> {
    let file = match host.own {
        0 => table.segment_file()?,
        _ => Arc::new(fetch(&table, Lane::Segment, host.ranks[0]).await?),
    };
    Segment::join(file.as_fd(), &host)
}
