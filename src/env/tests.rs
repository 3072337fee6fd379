use super::*;
use crate::ErrorKind;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use std::os::unix::ffi::OsStringExt;

/// Reads variables written as `NAME=VALUE;NAME=VALUE`. A later one replaces an earlier one.
fn read(variables: &str) -> Result<Settings> {
    read_beside(variables, None, false)
}

fn read_beside(variables: &str, place: Option<Place>, knows_where: bool) -> Result<Settings> {
    Settings::from_lookup(&lookup(variables), place, knows_where)
}

fn lookup(variables: &str) -> impl Fn(&str) -> Option<OsString> {
    |name| {
        let mut pairs = variables.rsplit(';').filter_map(|p| p.split_once('='));
        pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into())
    }
}

#[test]
fn code_and_variables_may_each_give_a_part() {
    let place = Some(Place { rank: 1, size: 2 });
    assert_eq!(
        read_beside("RANK=1;WORLD_SIZE=2", None, true)
            .unwrap()
            .place,
        place
    );
    let meeting = read_beside("MASTER_ADDR=node1", place, false)
        .unwrap()
        .meeting;
    assert_eq!(meeting.unwrap().host(), Some("node1"));
    assert!(read_beside("RANK=nonsense", place, true).is_ok());
}

/// The job as one line: launcher, place, local place and meeting.
fn job(variables: &str) -> String {
    let settings = read(variables).unwrap();
    let show =
        |place: Option<Place>| place.map_or("-".into(), |p| format!("{}/{}", p.rank, p.size));
    let meeting = match settings.meeting {
        None => "-".into(),
        Some(MeetingPlace::Address { hosts, port }) => format!("{} {port}", hosts.join(",")),
        Some(store) => format!("store {:?}", store.host()),
    };
    let (place, local) = (show(settings.place), show(settings.local));
    format!("{} {place} {local} {meeting}", settings.launcher)
}

#[track_caller]
fn assert_refused(variables: &str, words: &str) {
    let error = read(variables).err().expect(variables);
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(error.to_string().contains(words), "{error}");
}

const STANDARD: &str = "RANK=1;WORLD_SIZE=2;MASTER_ADDR=head;MASTER_PORT=7";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=2;OMPI_COMM_WORLD_SIZE=3;\
                        OMPI_COMM_WORLD_LOCAL_RANK=2;OMPI_COMM_WORLD_LOCAL_SIZE=3";
const MPICH: &str = "PMI_RANK=3;PMI_SIZE=4;MPI_LOCALRANKID=1;MPI_LOCALNRANKS=2";
const SLURM: &str = "SLURM_PROCID=6;SLURM_STEP_NUM_TASKS=7;SLURM_LOCALID=0;SLURM_NODEID=3;\
                     SLURM_STEP_TASKS_PER_NODE=2(x3),1;SLURM_STEP_NODELIST=n[01-04];\
                     SLURM_JOB_ID=1;SLURM_STEP_ID=2";

#[test]
fn without_a_launcher_the_process_is_alone() {
    for variables in [
        "",
        "RANK=;WORLD_SIZE= ;MASTER_ADDR=",
        "WORLD_SIZE=1",
        "SLURM_PROCID=0;SLURM_NTASKS=8",
        "JOB_COMPLETION_INDEX=3",
    ] {
        assert_eq!(job(variables), "none - - -", "{variables}");
    }
    assert_eq!(job("RANK=0;WORLD_SIZE=1"), "environment 0/1 - -");
}

#[test]
fn the_innermost_family_is_read_whole() {
    let pod = "JOB_COMPLETION_INDEX=8;WORLD_SIZE=9;MASTER_ADDR=head;MASTER_PORT=7";
    assert_eq!(job(pod), "Kubernetes 8/9 - head 7");
    let nested = format!("{pod};{SLURM}");
    assert_eq!(job(&nested), "Slurm 6/7 0/1 head 7");
    let nested = format!("{nested};{MPICH}");
    assert_eq!(job(&nested), "MPICH 3/4 1/2 head 7");
    let nested = format!("{nested};{OPEN_MPI}");
    assert_eq!(job(&nested), "Open MPI 2/3 2/3 head 7");
    assert_eq!(
        job(&format!("{nested};{STANDARD}")),
        "environment 1/2 - head 7"
    );
}

const FLUX: &str = "FLUX_TASK_RANK=1;FLUX_JOB_SIZE=2;FLUX_JOB_ID=f1;PMI_RANK=1;PMI_SIZE=2";
const JSRUN: &str = "JSM_NAMESPACE_RANK=1;JSM_NAMESPACE_SIZE=2;LSB_JOBID=1;PMIX_RANK=1";
const PALS: &str = "PALS_RANKID=1;PALS_LOCAL_RANKID=0;PALS_LOCAL_SIZE=1;PALS_APID=a;PMIX_RANK=1";
const PMIX: &str = "PMIX_RANK=1;PMIX_NAMESPACE=prterun-a-1@1";

#[test]
fn other_launchers_are_read_or_ask_for_what_they_leave_out() {
    let at_head = |variables: &str| job(&format!("{variables};MASTER_ADDR=head:7"));
    assert_eq!(at_head(&format!("{SLURM};{FLUX}")), "Flux 1/2 - head 7");
    assert_eq!(at_head(JSRUN), "LSF 1/2 - head 7");
    assert_eq!(
        at_head(&format!("{PALS};PMI_SIZE=2")),
        "PALS 1/2 0/1 head 7"
    );
    assert_eq!(
        at_head(&format!("{PALS};WORLD_SIZE=3")),
        "PALS 1/3 0/1 head 7"
    );
    assert_eq!(
        at_head(&format!("{SLURM};{PMIX};WORLD_SIZE=2")),
        "PMIx 1/2 - head 7"
    );
    for variables in [PALS, PMIX, "PMI_ID=0", "PMIX_RANK=0;WORLD_SIZE=1"] {
        assert_refused(variables, "set WORLD_SIZE to the number of ranks");
    }
    assert_refused("LSF_PM_TASKID=1", "set RANK to LSF_PM_TASKID minus 1");
    let by_srun = format!("{SLURM};{PALS};PMIX_NAMESPACE=slurm.pmix.1.2");
    assert_eq!(job(&by_srun), job(SLURM));
}

#[test]
fn one_of_many_is_alone_only_if_an_inner_launcher_says_so() {
    for outer in [
        OPEN_MPI,
        MPICH,
        SLURM,
        FLUX,
        JSRUN,
        PALS,
        PMIX,
        "LSF_PM_TASKID=2",
        "JOB_COMPLETION_INDEX=2",
        "SLURM_PROCID=1;SLURM_NTASKS=2",
    ] {
        let alone = format!("{outer};RANK=0;WORLD_SIZE=1");
        assert_refused(&alone, "as one of several");
        assert_eq!(
            job(&format!("{alone};TORCHELASTIC_RUN_ID=x")),
            "torchrun 0/1 - -"
        );
        assert_eq!(
            job(&format!("{alone};RALLIER_LAUNCHER=1:x")),
            "rallier run 0/1 - -"
        );
    }
    let one_task = "SLURM_PROCID=0;SLURM_STEP_NUM_TASKS=1;RANK=0;WORLD_SIZE=1";
    assert_eq!(job(one_task), "environment 0/1 - -");
    assert_refused("SLURM_PROCID=1;SLURM_NTASKS=2", "set RANK to its value");

    let mpirun = "OMPI_COMM_WORLD_RANK=0;OMPI_COMM_WORLD_SIZE=1;PMIX_RANK=0";
    assert_eq!(job(mpirun), "Open MPI 0/1 - -");
    assert_eq!(
        job(&format!("{mpirun};RANK=0;WORLD_SIZE=1")),
        "environment 0/1 - -"
    );
    for outer in [SLURM, MPICH, FLUX] {
        assert_refused(
            &format!("{mpirun};{outer}"),
            "unset OMPI_COMM_WORLD_RANK and",
        );
    }
}

fn id(variables: &str, ranks: std::ops::Range<usize>) -> JobId {
    JobId::read(Variables(&lookup(variables)), ranks, 9)
}

#[test]
fn ranks_meet_unless_their_launchers_name_different_jobs() {
    let torchrun = format!("{STANDARD};TORCHELASTIC_RUN_ID=x;SLURM_JOB_ID=1");
    let unnamed = format!("{torchrun};TORCHELASTIC_RUN_ID=none");
    let exported = format!("{SLURM};RANK=6;WORLD_SIZE=7");
    let step_for_each = format!("{SLURM};SLURM_PROCID=0;SLURM_STEP_NUM_TASKS=1;{STANDARD}");
    let named = format!("{SLURM};RALLIER_JOB_ID=a");
    let launched = format!("{STANDARD};RALLIER_LAUNCHER=1:a:0");
    let agents = format!("{SLURM};{unnamed};WORLD_SIZE=8;GROUP_WORLD_SIZE=2;SLURM_PROCID=0");
    let in_one_step = format!("{agents};SLURM_STEP_NUM_TASKS=2");
    let in_a_step_each = format!("{agents};SLURM_STEP_NUM_TASKS=1");
    let fixed_id = format!("{in_a_step_each};TORCHELASTIC_RUN_ID=1;SLURM_JOB_NUM_NODES=2");
    let elastic = format!("{fixed_id};SLURM_JOB_NUM_NODES=1");
    let lsf = format!("{STANDARD};LSB_JOBID=5;LSB_JOBINDEX=1");
    let elastic_lsf = format!("{lsf};TORCHELASTIC_RUN_ID=1;LSB_MCPU_HOSTS=a 8");
    let pod = "JOB_COMPLETION_INDEX=0;WORLD_SIZE=2;HOSTNAME=a-0";
    for (one, change, size, meet) in [
        (&*in_one_step, "SLURM_PROCID=1", 8, true),
        (&in_one_step, "SLURM_STEP_ID=3", 8, false),
        (&in_one_step, "SLURM_STEP_ID=3", 2, false),
        (&in_a_step_each, "SLURM_STEP_ID=3", 8, true),
        (&fixed_id, "SLURM_STEP_ID=3", 8, true),
        (&fixed_id, "SLURM_JOB_ID=2", 8, false),
        (&fixed_id, "SLURM_JOB_ID=2;SLURM_JOB_NUM_NODES=1", 8, true),
        (&elastic, "SLURM_JOB_ID=2", 8, true),
        (&elastic_lsf, "LSB_JOBID=6", 2, true),
        (&lsf, "LSB_JOBINDEX=2", 2, false),
        (&lsf, "LSB_JOBID=;PBS_JOBID=5", 2, false),
        (pod, "JOB_COMPLETION_INDEX=1;HOSTNAME=a-1", 2, true),
        (pod, "JOB_COMPLETION_INDEX=1;HOSTNAME=b-1", 2, false),
        // A pod on its node's network, and one of a second job that adds ranks to the first.
        (pod, "JOB_COMPLETION_INDEX=1;HOSTNAME=node7", 2, true),
        (pod, "HOSTNAME=b-0;RANK=1", 2, true),
        (SLURM, "SLURM_PROCID=0", 7, true),
        (SLURM, "SLURM_JOB_ID=2", 7, false),
        (SLURM, "SLURM_STEP_ID=3", 7, false),
        (SLURM, "SLURM_STEP_NUM_TASKS=;SLURM_JOB_ID=", 7, false),
        // A gang of some of the ranks, as PyTorch's sub-groups are.
        (SLURM, "SLURM_PROCID=0", 2, true),
        (SLURM, "SLURM_STEP_ID=3", 2, false),
        (&exported, "SLURM_STEP_ID=3", 7, false),
        (&step_for_each, "SLURM_STEP_ID=3", 2, true),
        (&step_for_each, "SLURM_JOB_ID=2", 2, false),
        // As when `ssh` starts the other.
        (
            &step_for_each,
            "SLURM_STEP_NUM_TASKS=;SLURM_JOB_ID=",
            2,
            true,
        ),
        (&torchrun, "TORCHELASTIC_RESTART_COUNT=1", 2, true),
        (&torchrun, "TORCHELASTIC_RUN_ID=y", 2, false),
        (&unnamed, "MASTER_PORT=8", 2, false),
        (&unnamed, "SLURM_JOB_ID=2", 2, false),
        (&launched, "RALLIER_LAUNCHER=1:a:1", 2, true),
        (&launched, "RALLIER_LAUNCHER=1:b:1", 2, false),
        (OPEN_MPI, "PMIX_NAMESPACE=b", 3, false),
        (FLUX, "FLUX_JOB_ID=f2", 2, false),
        (JSRUN, "LSB_JOBID=2", 2, false),
        (&format!("{PALS};{STANDARD}"), "PALS_APID=b", 2, false),
        (&named, "SLURM_JOB_ID=2", 7, true),
        (&named, "RALLIER_JOB_ID=b", 7, false),
    ] {
        let (ours, theirs) = (id(one, 0..size), id(&format!("{one};{change}"), 0..size));
        let excluded = [ours.excludes(&theirs), theirs.excludes(&ours)];
        assert_eq!(excluded, [!meet; 2], "{ours} and {theirs}, of {size}");
    }
}

#[test]
fn servers_and_clients_may_have_a_launcher_each() {
    let (server, client) = (id(FLUX, 0..2), id(SLURM, 2..9));
    assert!(!server.excludes(&client));
    assert!(client.excludes(&id(&format!("{SLURM};SLURM_JOB_ID=2"), 2..9)));
    assert!(id("RALLIER_JOB_ID=a", 0..2).excludes(&client));
}

#[test]
fn slurm_meets_on_the_first_node_at_a_port_of_the_step() {
    assert_eq!(job(SLURM), "Slurm 6/7 0/1 n01 20103");
    assert_eq!(job(&format!("{SLURM};PMI_RANK=6;PMI_SIZE=7")), job(SLURM));
    assert_ne!(job(&format!("{SLURM};SLURM_STEP_ID=3")), job(SLURM));
    assert_ne!(job(&format!("{SLURM};SLURM_JOB_ID=2")), job(SLURM));
    for (list, first) in [
        ("solo", "solo"),
        ("a-1,b[1-2]", "a-1"),
        ("r[2-3]n[07,09-12]-ib,login", "r2n07-ib"),
    ] {
        let found = job(&format!("{SLURM};SLURM_STEP_NODELIST={list}"));
        assert_eq!(found, format!("Slurm 6/7 0/1 {first} 20103"));
    }
    assert_refused(
        &format!("{SLURM};SLURM_STEP_NODELIST=n[1"),
        "such as n[01-04]",
    );
}

#[test]
fn where_slurm_may_put_rank_0_anywhere_every_node_is_tried() {
    let nodes = "SLURM_STEP_NODELIST=r[1-2]n[07,09-10],login";
    for layout in ["SLURM_DISTRIBUTION=arbitrary", "SLURM_HET_SIZE=2"] {
        assert_eq!(
            job(&format!("{SLURM};{nodes};{layout}")),
            "Slurm 6/7 0/1 r1n07,r1n09,r1n10,r2n07,r2n09,r2n10,login 20103"
        );
    }
    assert_refused(
        &format!("{SLURM};SLURM_STEP_NODELIST=n[0-999][0-999]"),
        "up to 65536 nodes",
    );
}

#[test]
fn mpirun_needs_an_address_only_on_several_hosts() {
    let first = job(&format!("{OPEN_MPI};PMIX_NAMESPACE=one"));
    assert!(first.starts_with("Open MPI 2/3 2/3 127.0.0.1 "), "{first}");
    assert_ne!(first, job(&format!("{OPEN_MPI};PMIX_NAMESPACE=two")));
    assert_refused(MPICH, "-genv MASTER_ADDR");
    let spread = format!("{OPEN_MPI};OMPI_COMM_WORLD_SIZE=6");
    assert_refused(&spread, "-x MASTER_ADDR");
}

#[test]
fn stores_replace_the_address() {
    let torchrun = format!("{STANDARD};TORCHELASTIC_RUN_ID=x;TORCHELASTIC_USE_AGENT_STORE=");
    assert_eq!(job(&format!("{torchrun}False")), "torchrun 1/2 - head 7");
    assert_eq!(
        job(&format!("{torchrun}True")),
        "torchrun 1/2 - store Some(\"head\")"
    );
    assert_eq!(
        job(&format!("{MPICH};RALLIER_STORE=d")),
        "MPICH 3/4 1/2 store None"
    );
}

#[test]
fn addresses_are_taken_as_typed() {
    for (typed, meant) in [
        (" LocalHost ", "localhost 29500"),
        ("[::1]", "::1 29500"),
        ("::1", "::1 29500"),
        ("[::1]:8", "::1 8"),
        ("FD00::A", "fd00::a 29500"),
        ("tcp://10.0.0.1:8", "10.0.0.1 8"),
    ] {
        let found = job(&format!("RANK= 1 ;WORLD_SIZE=2\r;MASTER_ADDR={typed}"));
        assert_eq!(found, format!("environment 1/2 - {meant}"));
    }
    assert_eq!(parse_address("[::1]:80").unwrap(), ("::1".into(), 80));
    for bad in [
        "host",
        ":80",
        "host:0",
        "host:65536",
        "[::1",
        "[::1]80",
        "a b:1",
    ] {
        assert_eq!(parse_address(bad).unwrap_err().kind(), ErrorKind::Config);
    }
}

#[test]
fn options_are_taken_as_typed() {
    let settings = read(
        "RALLIER_BACKEND= SHM, Tcp,shm,;RALLIER_INTERFACE=enP1s0,ib0;RALLIER_SECRET=a B\n;\
         RALLIER_PORT_RANGE=5000 - 5010;RALLIER_TRACE=my traces;RALLIER_LOG=Debug",
    )
    .unwrap();
    assert_eq!(settings.backend.unwrap(), ["shm", "tcp"]);
    assert_eq!(settings.interfaces.unwrap(), ["enP1s0", "ib0"]);
    assert_eq!(settings.secret.unwrap(), "a B");
    assert_eq!(settings.ports, Some(5000..=5010));
    assert_eq!(settings.trace, Some("my traces".into()));
    for typed in ["90", "90s", "90 S", "1.5m", "1.5 minutes", "90000ms", "9e1"] {
        let settings = read(&format!(
            "RALLIER_TIMEOUT={typed};RALLIER_HEARTBEAT_TIMEOUT=1h"
        ));
        let settings = settings.unwrap();
        assert_eq!(settings.timeout, Some(Duration::from_secs(90)), "{typed}");
        assert_eq!(settings.heartbeat_timeout, Some(Duration::from_secs(3600)));
    }
}

#[test]
fn a_bad_value_is_named_with_what_would_work() {
    for (change, words) in [
        ("RANK=two", "RANK is \"two\", but must be a whole number"),
        ("RANK=-1", "RANK is \"-1\""),
        ("RANK=2", "RANK is 2, but must be from 0 to 1"),
        ("RANK=", "RANK is not set"),
        ("WORLD_SIZE=", "WORLD_SIZE is not"),
        ("WORLD_SIZE=0", "from 1 to 65536"),
        ("WORLD_SIZE=65537", "from 1 to 65536"),
        ("MASTER_ADDR=", "MASTER_ADDR is not set"),
        ("MASTER_ADDR=a/b", "a host name or an IP address"),
        ("MASTER_ADDR=fe80::1%eth0", "not a link-local one"),
        ("MASTER_ADDR=head:8", "but MASTER_PORT is 7"),
        ("MASTER_PORT=0", "from 1 to 65535"),
        ("RALLIER_BACKEND=,", "one name"),
        ("RALLIER_PORT_RANGE=9-8", "lowest first"),
        ("RALLIER_LOG=loud", "off, error, warn"),
    ] {
        assert_refused(&format!("{STANDARD};{change}"), words);
    }
    for time in ["0", "-1", "nan", "inf", "1e30", "366d", "s", "5 parsecs"] {
        assert_refused(&format!("RALLIER_TIMEOUT={time}"), "such as 30 (seconds)");
    }
}

#[test]
fn an_unreadable_secret_is_not_quoted() {
    let secret = OsString::from_vec(b"hunter\xff".to_vec());
    let read = Settings::from_lookup(
        &|name| (name == "RALLIER_SECRET").then(|| secret.clone()),
        None,
        false,
    );
    assert_eq!(
        read.err().unwrap().message(),
        "RALLIER_SECRET is not UTF-8 text"
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_text_gives_settings_or_a_config_error(text in r"[\[\]():%,.xé0-9sİ -]{0,12}") {
        for name in [
            "MASTER_ADDR", "RALLIER_TIMEOUT", "RALLIER_PORT_RANGE", "SLURM_PROCID",
            "SLURM_STEP_NODELIST", "SLURM_STEP_TASKS_PER_NODE",
        ] {
            match read(&format!("{SLURM};{name}={text}")) {
                Ok(settings) => prop_assert!(settings.place.is_none_or(|p| p.rank < p.size)),
                Err(error) => prop_assert_eq!(error.kind(), ErrorKind::Config),
            }
        }
    }
}
