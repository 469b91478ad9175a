"""Makes the calls to Windows that Python's own library lacks. Import it only there."""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from typing import Any

assert sys.platform == "win32"

import msvcrt  # noqa: E402
import winreg  # noqa: E402
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID  # noqa: E402

SHARING_VIOLATION = 32
_GENERIC_READ, _DELETE, _READ_ATTRIBUTES = 0x8000_0000, 0x1_0000, 0x80
_SHARE_NOTHING, _SHARE_READ, _SHARE_WRITE, _SHARE_DELETE = 0, 1, 2, 4
_SHARE_ALL = _SHARE_READ | _SHARE_WRITE | _SHARE_DELETE
_OPEN_EXISTING = 3
_BACKUP_SEMANTICS, _DELETE_ON_CLOSE = 0x0200_0000, 0x0400_0000
_INVALID_HANDLE = HANDLE(-1).value
_FILE_BASIC_INFO = 0
_TICKS_BEFORE_1970 = 116_444_736_000_000_000
_JOB_ASSIGN_PROCESS = 1
_JOB_EXTENDED_LIMITS = 9
_JOB_DIE_ON_UNHANDLED_EXCEPTION, _JOB_KILL_ON_CLOSE = 0x400, 0x2000
_CURRENT_PROCESS = -1


class _FileBasicInfo(ctypes.Structure):
    _fields_ = (
        ("CreationTime", ctypes.c_int64),
        ("LastAccessTime", ctypes.c_int64),
        ("LastWriteTime", ctypes.c_int64),
        ("ChangeTime", ctypes.c_int64),
        ("FileAttributes", DWORD),
    )


class _JobLimits(ctypes.Structure):
    """Has the layout of JOBOBJECT_EXTENDED_LIMIT_INFORMATION on 64-bit Windows."""

    _fields_ = (("time_limits", ctypes.c_int64 * 2), ("LimitFlags", DWORD), ("others", ctypes.c_int64 * 15))


_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)


def _function(name: str, result: Any, *arguments: Any) -> Any:
    """Returns a function of kernel32 that raises OSError when it fails."""

    def checked(value: Any, *_: Any) -> Any:
        if not value or value == _INVALID_HANDLE:
            raise ctypes.WinError(ctypes.get_last_error())
        return value

    function = getattr(_kernel32, name)
    function.restype, function.argtypes, function.errcheck = result, arguments, checked
    return function


_close = _function("CloseHandle", BOOL, HANDLE)
_create_file = _function("CreateFileW", HANDLE, LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE)
_get_file_information = _function("GetFileInformationByHandleEx", BOOL, HANDLE, DWORD, LPVOID, DWORD)
_create_job = _function("CreateJobObjectW", HANDLE, LPVOID, LPCWSTR)
_set_job_information = _function("SetInformationJobObject", BOOL, HANDLE, DWORD, LPVOID, DWORD)
_open_job = _function("OpenJobObjectW", HANDLE, DWORD, BOOL, LPCWSTR)
_assign_to_job = _function("AssignProcessToJobObject", BOOL, HANDLE, HANDLE)


def _open(path: str | os.PathLike[str], access: int, sharing: int, flags: int = 0) -> int:
    try:
        return int(_create_file(os.fspath(path), access, sharing, None, _OPEN_EXISTING, flags, None))
    except OSError as error:
        error.filename = os.fspath(path)
        raise


def open_shared(path: str | os.PathLike[str]) -> int:
    """Opens a file for reading, and lets others rename or delete it meanwhile. Returns its descriptor."""
    return msvcrt.open_osfhandle(_open(path, _GENERIC_READ, _SHARE_ALL), os.O_RDONLY | os.O_NOINHERIT)


def change_time(path: os.PathLike[str]) -> int:
    """Returns what `st_ctime_ns` is on other systems. On Windows, Python puts the time of creation there."""
    times = _FileBasicInfo()
    handle = _open(path, _READ_ATTRIBUTES, _SHARE_ALL, _BACKUP_SEMANTICS)
    try:
        _get_file_information(handle, _FILE_BASIC_INFO, ctypes.byref(times), ctypes.sizeof(times))
    finally:
        _close(handle)
    # FAT and exFAT keep no change time.
    return int((times.ChangeTime or times.LastWriteTime) - _TICKS_BEFORE_1970) * 100


def is_open_for_writing(path: os.PathLike[str]) -> bool:
    try:
        _close(_open(path, _GENERIC_READ, _SHARE_READ | _SHARE_DELETE))
    except OSError as error:
        return error.winerror == SHARING_VIOLATION
    return False


def require_renameable(path: os.PathLike[str]) -> None:
    """Raises PermissionError if a process has a file open, and does not let others rename it."""
    _close(_open(path, _DELETE, _SHARE_ALL, _BACKUP_SEMANTICS))


def delete_if_closed(path: os.PathLike[str]) -> None:
    """Deletes a file. It raises OSError if any process has the file open."""
    _close(_open(path, _DELETE, _SHARE_NOTHING, _DELETE_ON_CLOSE))


@functools.cache
def has_long_paths() -> bool:
    with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"SYSTEM\CurrentControlSet\Control") as control:
        try:
            with winreg.OpenKey(control, "FileSystem") as key:
                return bool(winreg.QueryValueEx(key, "LongPathsEnabled")[0])
        except FileNotFoundError:
            return False


@contextlib.contextmanager
def job(name: str) -> Iterator[None]:
    """Makes a job object. Its processes and their children die when the block ends, or this process does."""
    handle = _create_job(None, name)
    try:
        # Without the second flag, a crash would wait for someone to close a dialog box.
        limits = _JobLimits(LimitFlags=_JOB_KILL_ON_CLOSE | _JOB_DIE_ON_UNHANDLED_EXCEPTION)
        _set_job_information(handle, _JOB_EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits))
        yield
    finally:
        _close(handle)


def join_job(name: str) -> None:
    """Puts this process in a job object. It raises OSError if the process that made the job has ended."""
    handle = _open_job(_JOB_ASSIGN_PROCESS, False, name)
    try:
        _assign_to_job(handle, _CURRENT_PROCESS)
    finally:
        _close(handle)
