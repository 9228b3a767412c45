//! The calls of one round. Every rank draws the same sizes, and checks its results against a formula.

use collectix::ReduceOp::Sum;
use collectix::{Compare, ErrorKind, Group, Result, Work};
use futures::executor::block_on;

pub struct Mix {
    world: Group,
    random: fastrand::Rng,
    pub rounds: u64,
}

impl Mix {
    pub fn new(world: Group, seed: u64) -> Self {
        Self { world, random: fastrand::Rng::with_seed(seed), rounds: 0 }
    }

    pub fn run_round(&mut self) -> Result<()> {
        self.rounds += 1;
        // From no element to 8 MiB, with each power of two about as likely.
        let mut draw_len = || {
            let bits = self.random.u32(0..=20);
            self.random.usize(..1 << bits)
        };
        let lens: [usize; 4] = std::array::from_fn(|_| draw_len());
        self.collectives(&self.world, lens[0])?;
        self.values()?;
        self.messages(lens[1])?;
        self.symmetric(lens[2])?;
        let half = self.world.split((self.world.rank() + self.rounds as usize) % 3 / 2, 0).wait()?;
        self.collectives(&half, lens[3] / 16)?;
        self.recovery()
    }

    /// What a rank contributes at an index, in this round.
    fn element(&self, rank: usize, index: usize) -> u64 {
        self.rounds * 1_000_003 + (rank * 7919 + index) as u64
    }

    fn data(&self, rank: usize, len: usize) -> Vec<u64> {
        (0..len).map(|index| self.element(rank, index)).collect()
    }

    #[track_caller]
    fn check(&self, found: &[u64], len: usize, expected: impl Fn(usize) -> u64) {
        assert!(found.iter().copied().eq((0..len).map(expected)), "a wrong result in round {}", self.rounds);
    }

    /// Several in flight at once: one is dropped, one blocks, and the rest are awaited.
    fn collectives(&self, group: &Group, len: usize) -> Result<()> {
        let (me, size, part) = (group.rank(), group.size(), len / group.size());
        let (root, mut borrowed) = (self.rounds as usize % size, self.data(me, 4));
        let total = |index| (0..size).map(|rank| self.element(rank, index)).sum();
        let works = [
            group.all_reduce(self.data(me, len), Sum),
            group.broadcast(self.data(me, len), root),
            group.all_gather(self.data(me, part)),
            group.reduce_scatter(self.data(me, part * size), Sum),
            group.all_to_all(self.data(me, part * size)),
        ];
        drop(group.scan(self.data(me, part), Sum));
        let results = block_on(futures::future::try_join_all(works))?;
        group.blocking().all_reduce(&mut borrowed, Sum)?;
        self.check(&borrowed, 4, total);
        self.check(&results[0], len, total);
        self.check(&results[1], len, |index| self.element(root, index));
        self.check(&results[2], part * size, |index| self.element(index / part, index % part));
        self.check(&results[3], part, |index| total(me * part + index));
        self.check(&results[4], part * size, |index| self.element(index / part, me * part + index % part));
        Ok(())
    }

    /// Also a call that every rank refuses.
    fn values(&self) -> Result<()> {
        let (world, size) = (&self.world, self.world.size());
        let refused = world.broadcast([0_u8], size).wait().map_err(|error| error.kind());
        assert_eq!(refused, Err(ErrorKind::InvalidArgument));
        let values = world.all_gather_value_owned(self.data(world.rank(), world.rank())).wait()?;
        assert!(values.into_iter().eq((0..size).map(|rank| self.data(rank, rank))));
        let rows = world.all_reduce_sparse(&[self.rounds, 0], &[1, world.rank()], 1, Sum).wait()?;
        assert_eq!((rows.indices, rows.values), (vec![0, self.rounds], vec![(0..size).sum(), size]));
        Ok(())
    }

    /// Round a ring, under a tag that is new in each round.
    fn messages(&self, len: usize) -> Result<()> {
        let (world, tag, (next, previous)) = (&self.world, self.rounds as u32, self.neighbours());
        let sends = [len, 3].map(|len| world.send(self.data(world.rank(), len), next, tag));
        self.check(&world.recv(vec![0; len], previous, tag).wait()?, len, |index| {
            self.element(previous, index)
        });
        assert_eq!(world.recv_any(vec![0; 3], tag).wait()?, (self.data(previous, 3), previous));
        sends.into_iter().try_for_each(|send| send.wait().map(drop))
    }

    /// On a group and buffers that last for this round only.
    fn symmetric(&self, len: usize) -> Result<()> {
        let (group, (next, previous)) = (self.duplicate().wait()?, self.neighbours());
        let data = group.symmetric::<u64>("data", len).wait()?;
        let words = group.symmetric::<u64>("words", 2).wait()?;
        let _never_signalled = words.wait_until(0, Compare::Equal(u64::MAX));
        words.fetch_add(1, next, 1).wait()?;
        data.put_signal(self.data(group.rank(), len), next, 0, words.set(0, self.rounds)).wait()?;
        words.wait_until(0, Compare::Equal(self.rounds)).wait()?;
        self.check(&data.to_vec()?, len, |index| self.element(previous, index));
        assert_eq!(words.to_vec()?, [self.rounds, 1]);
        group.barrier().wait()
    }

    /// An agreement, and then a group that is aborted with a receive pending, and shrunk.
    fn recovery(&self) -> Result<()> {
        let dissenter = self.rounds as usize % (2 * self.world.size());
        assert_eq!(self.world.agree(self.world.rank() != dissenter).wait()?, dissenter >= self.world.size());
        let group = self.duplicate().wait()?;
        let unanswered = group.recv_any([0_u8], 0);
        let shrunk = group.shrink().wait()?;
        assert_eq!(unanswered.wait().map_err(|error| error.kind()), Err(ErrorKind::Aborted));
        assert_eq!(shrunk.all_reduce([1], Sum).wait()?, [self.world.size()]);
        let _dropped_with_its_group = shrunk.recv_any([0_u8], 0);
        Ok(())
    }

    fn duplicate(&self) -> Work<Group> {
        self.world.new_group(&Vec::from_iter(0..self.world.size()))
    }

    fn neighbours(&self) -> (usize, usize) {
        let (me, size) = (self.world.rank(), self.world.size());
        ((me + 1) % size, (me + size - 1) % size)
    }
}
