"""The script that a persistent bash runs: read a command, evaluate it, report, and again.

Bash and the supervisor share four descriptors, all of them the supervisor's:

    ORDERS   pipe         A line for each command: the descriptors of its stdin, stdout and stderr.
    COMMAND  memory file  The command, ended by a NUL. Also scratch space while bash exits.
    REPORTS  pipe         After each command: the EXIT trap, status, directory and last job's pid.
    STATE    memory file  What a new bash needs to take over: the directory, a NUL, declarations.

Bash opens each through /proc only when it needs it, so a command can't close or redirect one, and a
background job can't inherit it. A round of the loop in `_SERVING` goes like this:

1. Keep the last command's status, and turn off the options and traps that would disturb the rest.
2. Unless there was no command yet (`__towline_idle`), report. Only then save the exports to STATE,
   so that the caller doesn't wait for that.
3. Wait for a line on ORDERS, read COMMAND, and redirect stdin, stdout and stderr.
4. Evaluate the command. That is the whole body of the loop, so `break` and `continue` do no harm.

Three traps surround it. EXIT saves everything (`_SAVING`). INTERRUPT_SIGNAL saves, and then unwinds
the command. XFSZ only keeps bash alive when a write meets the RLIMIT_FSIZE of a full disk. A save
that failed for that reason is repeated in a subshell, which lifts the limit for itself.
"""

from __future__ import annotations

#: Tells bash to abandon the command. A real-time signal, which no script thinks to trap.
INTERRUPT_SIGNAL = 62
#: Our EXIT trap, and how `trap -p` prints it.
EXIT_TRAP = "{ __towline_leave; } 2>/dev/null"
EXIT_TRAP_LISTING = f"trap -- '{EXIT_TRAP}' EXIT\n".encode()

#: Ends bash on the spot, by way of its EXIT trap. SIGVTALRM, which no script thinks to trap either.
TERMINATE_SIGNAL = 26

_NO_LIMIT = "builtin ulimit -S -f hard"

# A bash that ends within a function still sees its locals, and can't be asked which they are. So
# every global is marked with `-t`, which means nothing on a variable, and whatever shows without
# the mark is unset, twice for each function at most: it may have been called as `name=value f`.
# A nameref passes the mark on, so a global one is told by its ceasing to be one under `-g +n`.
# Unless the disk is full, none of this starts a process, which a timeout would kill.
_SAVING = r"""
__towline_save() {
    builtin set +euxva;
    __towline_list "$@" >|@FD@/@STATE@ || (@NO_LIMIT@; __towline_list "$@" >|@FD@/@STATE@);
};
__towline_list() {
    builtin printf '%s\0' "${PWD-}"; builtin umask -p; builtin shopt -p;
    builtin declare -p "$@"; builtin declare -f; builtin alias -p; builtin echo;
};
__towline_peel() {
    __towline_locals=();
    builtin declare -p "$@" >|@FD@/@COMMAND@;
    while TMOUT= IFS=' =' builtin read -r __towline_verb __towline_kind __towline_name _; do
        [[ $__towline_verb == declare ]] &&
        case $__towline_kind:$__towline_name in
            *:__towline_*) ;;
            -*t*:*) __towline_globals+=("$__towline_name");;
            -*n*:*)
                if builtin test -R "$__towline_name" &&
                    builtin declare -g +n "$__towline_name" && ! builtin test -R "$__towline_name";
                then builtin declare -gn "$__towline_name"; __towline_globals+=("$__towline_name");
                else builtin unset -n "$__towline_name" && __towline_locals+=("$__towline_name");
                fi;;
            -*r*:*) ;;
            -*) builtin unset -v "$__towline_name" && __towline_locals+=("$__towline_name");;
        esac;
    done <@FD@/@COMMAND@;
};
__towline_leave() {
    builtin set +euxva;
    @NO_LIMIT@;
    __towline_globals=();
    if ((${#FUNCNAME[@]} > 1)); then
        builtin declare -p >|@FD@/@COMMAND@;
        while TMOUT= IFS=' =' builtin read -r _ _ __towline_name _;
            do builtin declare -gt -- "$__towline_name"; done <@FD@/@COMMAND@;
        __towline_peel;
        for _ in "${FUNCNAME[@]}" "${FUNCNAME[@]}"; do
            [[ $__towline_locals ]] && __towline_peel "${__towline_locals[@]}";
        done;
        builtin declare -g +t "${__towline_globals[@]}";
    fi;
    __towline_save "${__towline_globals[@]}";
};
"""

# Ours and bash's own are left out. Aliases come last, or they would be expanded a second time.
_LISTING_THE_REST = b"""
builtin unset -f __towline_save __towline_list __towline_peel __towline_leave
builtin unset -v "${!__towline_@}" BASH BASHPID BASH_ALIASES BASH_ARGV0 BASH_CMDS BASH_COMMAND \
    BASH_EXECUTION_STRING BASH_SUBSHELL BASH_VERSION DIRSTACK EPOCHREALTIME EPOCHSECONDS FUNCNAME \
    GROUPS HISTCMD HOSTNAME LINENO RANDOM SECONDS SRANDOM
builtin umask -p; builtin set +o; builtin shopt -p
builtin declare -p; builtin declare -f; builtin alias -p; builtin echo
"""

# Bash has no way to abandon a command and live. So the interrupt sets a DEBUG trap, which runs
# before every further step, and leaves functions, sourced files and loops one by one until it is
# back in ours. Under `extdebug`, a trap that fails also skips the step. A compound command's
# redirections come before the trap, so `noclobber` keeps them from emptying files. The outer loop
# is there to catch a `break`.
_SERVING = r"""
builtin trap '@EXIT_TRAP@' EXIT;
builtin trap '{ builtin :; } 2>/dev/null' XFSZ;
builtin trap '{
    if [[ ! ${__towline_idle-} && ! ${__towline_flags-} ]]; then
        __towline_save;
        __towline_flags=$-;
        builtin set -C;
        builtin shopt -s extdebug;
        builtin trap "
            if ((BASHPID != $$)); then builtin exit 124;
            elif [[ \${BASH_SOURCE-} || \${FUNCNAME-} ]]; then builtin return 124;
            elif [[ \$BASH_COMMAND == __towline_* ]]; then builtin trap - DEBUG;
            else ! builtin break; fi" DEBUG;
    fi; } 2>/dev/null' @SIGNAL@;
__towline_idle=1;
while __towline_status=0; do while
    { __towline_status=$?; builtin set +euxva +o pipefail; builtin trap - ERR DEBUG RETURN; }
        &>/dev/null;
    if [[ ! ${__towline_idle-} ]]; then
        __towline_idle=1;
        builtin unset -f command;
        command exec <&- >|@FD@/@REPORTS@ 2>/dev/null || builtin exit "$__towline_status";
        builtin trap -p EXIT;
        builtin printf '\0%s\0%s\0%s\0' "$__towline_status" "${PWD-}" "${!:-0}";
        if [[ ${__towline_command-} != __towline_save ]]; then
            command exec >|@FD@/@STATE@;
            builtin printf '%s\0' "${PWD-}";
            builtin export -p || (@NO_LIMIT@; command exec >|@FD@/@STATE@;
                builtin printf '%s\0' "${PWD-}"; builtin export -p);
        fi;
    fi;
    TMOUT= IFS=' ' builtin read -r __towline_in __towline_out __towline_err <@FD@/@ORDERS@
        || builtin exit;
    TMOUT= IFS= builtin read -r -d '' __towline_command <@FD@/@COMMAND@;
    command exec <@FD@/"$__towline_in" >|@FD@/"$__towline_out" 2>|@FD@/"$__towline_err";
    __towline_idle=;
do
    builtin eval -- "$__towline_command";
done; done
"""


def script(descriptors: str, orders: int, command: int, reports: int, state: int) -> str:
    """Return the script as one line, so that errors count a command's lines from 1."""
    text = " ".join((_SAVING + _SERVING).split())
    for name, value in {
        "FD": descriptors,
        "ORDERS": orders,
        "COMMAND": command,
        "REPORTS": reports,
        "STATE": state,
        "EXIT_TRAP": EXIT_TRAP,
        "NO_LIMIT": _NO_LIMIT,
        "SIGNAL": INTERRUPT_SIGNAL,
    }.items():
        text = text.replace(f"@{name}@", str(value))
    return text


def quote(text: bytes) -> bytes:
    return b"'" + text.replace(b"'", b"'\\''") + b"'"


def restoring(state: bytes) -> bytes:
    """The command that gives a new shell the directory and variables that an old one saved."""
    directory, _, declarations = state.partition(b"\0")
    return taking_up(directory, b"builtin unset $(builtin compgen -e)\n" + declarations)


def taking_up(directory: bytes, declarations: bytes) -> bytes:
    """The command that enters a directory, if it still exists, and evaluates declarations."""
    return b"\n".join(
        [
            b"builtin cd -- " + quote(directory),
            b"builtin eval -- " + quote(declarations),
            b"builtin shopt -u extdebug",
            b'[[ . -ef $PWD ]] || builtin cd -- "$WORKSPACE"',  # it has been deleted
            b"__towline_idle= __towline_flags= __towline_command=",
        ]
    )


def listing_exports() -> bytes:
    """The command that prints what a child of the shell would inherit."""
    listing = (
        "{ builtin printf '%s\\0' \"${PWD-}\"; builtin export -p; builtin export -pf; "
        "builtin umask -p; } >|/proc/self/fd/1"  # opened anew, so that a second try starts afresh
    )
    return f"{listing} || ({_NO_LIMIT}; {listing})".encode()


def listing_changes(inherited: dict[bytes, bytes]) -> bytes:
    """The command that prints how the shell differs from a new one.

    It prints the exported names, a NUL, and commands. A subshell can unset what is to be left out.
    """
    lines = [b"(", _NO_LIMIT.encode(), b"builtin compgen -e; builtin printf '\\0'"]
    for name, value in inherited.items():
        lines.append(
            b'if [[ ! ${%s+set} ]]; then builtin echo "builtin unset %s"; ' % (name, name)
            + b'elif builtin test "$%s" = %s; ' % (name, quote(value))
            + b"then builtin unset -v %s; fi" % name
        )
    lines.append(_LISTING_THE_REST + b")")
    return b"\n".join(lines)


def running_exit_trap(listing: bytes, status: int) -> bytes:
    """The command that runs a trap which `trap -p EXIT` listed, and puts ours back."""
    handler = listing[len(b"trap -- ") : -len(b" EXIT\n")]  # quoted already, or absent
    ours = EXIT_TRAP_LISTING.rstrip()
    return b"builtin %s; (builtin exit %d); builtin eval -- %s" % (ours, status, handler)


#: Reads ~/.bashrc, where images activate their environments. Many return early if PS1 is unset.
START_UP = b'PS1="$ " builtin . ~/.bashrc; builtin cd -- "$WORKSPACE"'
#: Saves all that `restoring` can bring back. After other commands, only exports are saved.
SAVE = b"__towline_save"
#: Undoes the interrupt, and takes the notices of killed jobs, which the next command would print.
AFTER_INTERRUPT = (
    b"builtin shopt -u extdebug; [[ ${__towline_flags:-C} == *C* ]] || builtin set +C; "
    b"__towline_flags=; builtin jobs"
)
