//! How arrays travel: over a link between the cards where all ranks have one, and else through the host, by MPI.

use super::World;
use crate::backend::collective::{self, InFlight, Link};
use crate::backend::{Array, Device, filled, profile, with_room};
use crate::dtype::{DType, Float, Kind};
use crate::error::{Error, ErrorKind, Result};
use mpi::collective::SystemOperation;
use mpi::traits::{Communicator, CommunicatorCollectives, Equivalence, Root};
use std::time::Duration;

/// The most elements in one message. MPI counts them in an i32.
const MESSAGE: usize = 1 << 24;

/// `None` is the way through the host.
pub type Route<'a> = Option<&'a dyn Link>;

impl World {
    /// For arrays on these devices. The ranks choose together, so each array takes one route on all of them.
    pub(super) fn routes(&self, devices: &[Device]) -> Vec<Route<'_>> {
        let first = || devices.iter().copied().find(|&device| collective::can_link(device));
        let card = self.link.get().map(|(card, _)| *card).or_else(first);
        let elsewhere = self.any_each(devices.iter().map(|&device| Some(device) != card));
        let link = card.filter(|_| elsewhere.contains(&false)).and_then(|card| {
            let (_, link) = self.link.get_or_init(|| (card, self.join(card)));
            link.as_deref().inspect_err(|error| profile::advise(error)).ok()
        });
        elsewhere.into_iter().map(|is_elsewhere| link.filter(|_| !is_elsewhere)).collect()
    }

    /// Succeeds on all ranks, or on none.
    fn join(&self, card: Device) -> Result<Box<dyn Link>> {
        let (rank, ranks) = (self.rank(), self.size());
        let mut invitation = self.on_all("NCCL", if rank == 0 { collective::invite(card) } else { Ok([0; 128]) })?;
        self.all.process_at_rank(0).broadcast_into(&mut invitation[..]);
        // If one rank fails to join, the others may wait for it for ever. So they wait on a thread that can be left behind.
        let (sender, receiver) = std::sync::mpsc::channel();
        std::thread::spawn(move || _ = sender.send(collective::join(card, invitation, rank, ranks)));
        let mut outcome = None;
        loop {
            outcome = outcome.or_else(|| receiver.recv_timeout(Duration::from_millis(50)).ok());
            match (&self.any_each([matches!(outcome, Some(Err(_))), outcome.is_none()])[..], outcome) {
                ([false, false], Some(link)) => return link,
                ([false, _], unfinished) => outcome = unfinished,
                (_, own) => {
                    // Closing a link waits for the others too.
                    let cause = own.and_then(|own| own.map(std::mem::forget).err());
                    let cause = cause.unwrap_or_else(|| Error::new(ErrorKind::Device, "another rank can't join NCCL"));
                    return Err(cause.within("tensors go through the host; does each rank have a card of its own?"));
                }
            }
        }
    }

    /// Starts the mean over the ranks of f32 or f64 numbers.
    pub(super) fn start_average(&self, own: Array, route: Route) -> Result<InFlight> {
        let mean = match route {
            Some(link) => return link.average(own),
            None if own.dtype() == DType::Float32 => self.average_on_host::<f32>(own),
            None => self.average_on_host::<f64>(own),
        }?;
        Ok(Box::new(|| Ok(mean)))
    }

    fn average_on_host<F: Float + Equivalence>(&self, own: Array) -> Result<Array> {
        // Divided first, so that the sum overflows only if the mean does.
        let (mut terms, ranks) = (with_room::<F>(own.numel())?, F::cast_from_i32(self.all.size()));
        terms.extend(own.host()?.data::<F>().iter().map(|&value| value / ranks));
        let mut sums = filled(F::default(), terms.len())?;
        for (terms, sums) in terms.chunks(MESSAGE).zip(sums.chunks_mut(MESSAGE)) {
            self.all.all_reduce_into(terms, sums, SystemOperation::sum());
        }
        Array::from_vec(sums, own.shape())
    }

    /// The root's array, on the device of this rank's. The root keeps its own.
    pub(super) fn broadcast_array(&self, own: &Array, root: usize, route: Route) -> Result<Array> {
        let given = (root == self.rank()).then_some(own);
        let received = match route {
            Some(link) => link.broadcast(own, root),
            None => self.broadcast_on_host(given, own.kind(), own.shape(), root),
        }?;
        given.unwrap_or(&received).to(own.device())
    }

    /// Only the root has an array to give.
    pub(super) fn broadcast_on_host(
        &self,
        given: Option<&Array>,
        kind: &'static Kind,
        shape: &[usize],
        root: usize,
    ) -> Result<Array> {
        Array::from_bytes_with(kind, shape, |bytes| {
            if let Some(given) = given {
                bytes.copy_from_slice(given.host()?.bytes().expect("it is contiguous"));
            }
            bytes.chunks_mut(MESSAGE).for_each(|message| self.all.process_at_rank(root as i32).broadcast_into(message));
            Ok(())
        })
    }

    /// The root's short list, whose length the others need not know.
    pub(super) fn broadcast_list<T: Equivalence + Default + Clone>(&self, mut list: Vec<T>, root: usize) -> Vec<T> {
        let (root, mut len) = (self.all.process_at_rank(root as i32), list.len() as u64);
        root.broadcast_into(&mut len);
        list.resize(len as usize, T::default());
        if len > 0 {
            root.broadcast_into(&mut list[..]);
        }
        list
    }

    /// For a failure in the midst of an exchange, such as a lack of memory. The others would wait for ever, so it ends the job.
    pub(super) fn or_abort<R>(&self, op: &str, outcome: Result<R>) -> R {
        outcome.unwrap_or_else(|error| {
            eprintln!("{op}: rank {} ends the job: {error}", self.rank());
            self.all.abort(1)
        })
    }
}
