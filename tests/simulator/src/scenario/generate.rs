//! Makes a scenario from any bytes, so that seeds and fuzzers explore the same space.

use arbitrary::{Result, Unstructured};
use rallier_core::{DataType, LinkCost, MIN_SCRATCH, Operation, ReduceOp};

use super::{Program, Scenario, Trouble};
use crate::network::{Conditions, Fault};
use crate::{Case, Cluster, Layout};

const SCRATCH_SIZES: &[usize] = &[MIN_SCRATCH, 17, 40, 100, 256, 1000, 4096, 1 << 16, 1 << 18];

impl Scenario {
    /// The scenario that `seed` stands for. Its remainder by 3 picks the kind of trouble.
    pub fn from_seed(seed: u64) -> Self {
        Self::from_seed_on(seed, 33)
    }

    /// [`from_seed`](Self::from_seed), on at most `most_ranks`, which is two or more.
    pub fn from_seed_on(seed: u64, most_ranks: usize) -> Self {
        let mut bytes = [0; 2048];
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
        let trouble = [Trouble::None, Trouble::Fault, Trouble::Mismatch][(seed % 3) as usize];
        Self::from_bytes(&bytes, trouble, most_ranks)
    }

    /// The scenario that a fuzzer's input stands for. Its first byte picks the kind of trouble.
    pub fn from_fuzzer(data: &[u8], most_ranks: usize) -> Self {
        let (kind, data) = data.split_first().unwrap_or((&0, data));
        Self::from_bytes(data, Trouble::from(*kind), most_ranks)
    }

    /// A scenario on at most `most_ranks`, small enough to run in milliseconds.
    pub fn from_bytes(bytes: &[u8], trouble: Trouble, most_ranks: usize) -> Self {
        generate(&mut Unstructured::new(bytes), trouble, most_ranks).expect("no choice is empty")
    }
}

impl From<u8> for Trouble {
    /// Half of all bytes stand for none.
    fn from(byte: u8) -> Self {
        [Self::None, Self::None, Self::Fault, Self::Mismatch][usize::from(byte % 4)]
    }
}

fn generate(u: &mut Unstructured, trouble: Trouble, most_ranks: usize) -> Result<Scenario> {
    let conditions = Conditions {
        capacity: *u.choose(&[usize::MAX, 1, 2, 7, 32, 33, 100, 4096, 65_536])?,
        split: *u.choose(&[usize::MAX, 1, 3, 50, 5000, 100_000])?,
        jitter: *u.choose(&[0, 1000, 1_000_000])?,
        buffered: u.arbitrary()?,
        timed: false,
        seed: u.arbitrary::<u16>()?.into(),
        ..Conditions::IDEAL
    };
    let grain = conditions.capacity.min(conditions.split).min(1000);
    let most = if grain >= 32 && u.ratio(1, 6)? {
        most_ranks
    } else {
        most_ranks.min(9)
    };
    let size = u.int_in_range(if trouble == Trouble::None { 1 } else { 2 }..=most)?;
    let cluster = cluster(u, size)?;
    let scratch = *u.choose(SCRATCH_SIZES)?;
    // Few bytes a write, or little scratch, make for many steps.
    let longest = (400 * grain).min(4 * scratch) / (size * size) + 3;
    let calls = (0..u.int_in_range(1..=3)?)
        .map(|_| case(u, size, longest))
        .collect::<Result<_>>()?;
    let mut scenario = Scenario {
        cluster,
        conditions,
        program: Program { scratch, calls },
        odd: None,
    };
    let victim = u.choose_index(size)?;
    match trouble {
        Trouble::None => {}
        Trouble::Fault => {
            let other = (victim + u.int_in_range(1..=size - 1)?) % size;
            let fault = *u.choose(&[
                Fault::Cut(victim, other),
                Fault::Dropped(victim),
                Fault::Frozen(victim),
            ])?;
            let after = (usize::from(u.arbitrary::<u8>()?) * size) << u.int_in_range(0..=8)? >> 3;
            scenario.conditions.fault = Some((fault, after));
        }
        Trouble::Mismatch => {
            scenario.odd = Some((victim, deviate(u, &mut scenario.program, victim)?))
        }
    }
    Ok(scenario)
}

fn cluster(u: &mut Unstructured, size: usize) -> Result<Cluster> {
    let far = LinkCost::new(*u.choose(&[1e4, 100.0, 1.0])?, 1.0, *u.choose(&[0.0, 1e3])?);
    let hosts = u.int_in_range(0..=size.min(5))?;
    if hosts < 2 {
        return Ok(Cluster::uniform(size, far));
    }
    let labels = (0..size)
        .map(|_| u.choose_index(hosts))
        .collect::<Result<Vec<_>>>()?;
    Ok(Cluster::on_hosts(
        &labels,
        LinkCost::new(1.0, 0.05, 0.0),
        far,
    ))
}

fn case(u: &mut Unstructured, size: usize, longest: usize) -> Result<Case> {
    let operation = *u.choose(Operation::ALL)?;
    let longest = *u.choose(&[longest.min(3), longest.min(70), longest])?;
    let mut case = Case::new(operation, size, u.int_in_range(0..=longest)?);
    case.data_type = *u.choose(DataType::ALL)?;
    case.op = reduction(u, &case)?;
    case.records = !operation.reduces() && u.ratio(1, 3)?;
    case.root = if operation.has_root() {
        u.choose_index(size)?
    } else {
        0
    };
    case.reproducible = u.ratio(1, 5)?;
    case.seed = u.arbitrary::<u8>()?.into();
    let algorithms = operation.algorithms();
    case.algorithm = algorithms
        .get(u.int_in_range(0..=algorithms.len())?)
        .copied();
    let blocks = if operation == Operation::AllToAll {
        size * size
    } else {
        size
    };
    case.layout = match (operation, u.choose_index(3)?) {
        (Operation::AllGather | Operation::ReduceScatter, 1) => Layout::InPlace,
        (_, 2) if case.has_blocks() => {
            let counts = (0..blocks).map(|_| u.int_in_range(0..=case.count));
            Layout::Uneven(counts.collect::<Result<_>>()?)
        }
        _ => Layout::Even,
    };
    Ok(case)
}

/// One that `case` can take.
fn reduction(u: &mut Unstructured, case: &Case) -> Result<ReduceOp> {
    let bitwise = if case.data_type.is_float() { 3 } else { 0 };
    let op = *u.choose(&ReduceOp::ALL[..ReduceOp::ALL.len() - bitwise])?;
    Ok(for_operation(op, case.operation))
}

fn for_operation(op: ReduceOp, operation: Operation) -> ReduceOp {
    match op {
        ReduceOp::Mean if operation.is_scan() => ReduceOp::Sum,
        _ => op,
    }
}

/// Makes the program of `odd`, which differs from `usual` in the last of its calls. Both then
/// make a call in which some only send, and one in which all hear from all.
fn deviate(u: &mut Unstructured, usual: &mut Program, odd: usize) -> Result<Program> {
    let mut program = usual.clone();
    let last = program.calls.last_mut().expect("a program has a call");
    let (size, seed) = (last.size, last.seed);
    match u.choose_index(9)? {
        0 => {
            let operation = *u.choose(Operation::ALL)?;
            let Case { data_type, op, .. } = *last;
            let layout = if operation == last.operation {
                last.layout.clone()
            } else {
                Layout::Even
            };
            *last = Case {
                data_type,
                op: for_operation(op, operation),
                seed,
                layout,
                ..Case::new(operation, size, last.count)
            };
        }
        1 if last.operation != Operation::Barrier => {
            last.count = *u.choose(&[0, last.count + 1, 2 * last.count])?;
        }
        2 => {
            let fits = |other: &&DataType| !other.is_float() || !last.op.name().starts_with("Bit");
            last.data_type = **u.choose(&Vec::from_iter(DataType::ALL.iter().filter(fits)))?;
        }
        3 if !last.operation.reduces() => last.records ^= true,
        3 => last.op = reduction(u, last)?,
        4 if last.operation.has_root() => last.root = u.choose_index(size)?,
        4 => last.reproducible ^= true,
        5 => last.algorithm = Some(*u.choose(last.operation.algorithms())?),
        6 if let Layout::Uneven(counts) = &mut last.layout => {
            let other = (odd + u.int_in_range(1..=size - 1)?) % size;
            if last.operation == Operation::AllToAll {
                counts[other * size + odd] += 1;
            } else {
                // The total stays as it is.
                counts.swap(other, odd);
            }
        }
        7 => {
            // With other scratch a call may be refused, and the next must not pass for it.
            usual.calls.drain(..usual.calls.len() - 1);
            program = Program {
                scratch: *u.choose(SCRATCH_SIZES)?,
                calls: usual.calls.clone(),
            };
        }
        _ => drop(program.calls.pop()),
    }
    let closing = [
        Case {
            root: u.choose_index(size)?,
            seed,
            ..Case::new(Operation::Broadcast, size, 2)
        },
        Case::new(Operation::Barrier, size, 0),
    ];
    usual.calls.extend(closing.clone());
    program.calls.extend(closing);
    Ok(program)
}
