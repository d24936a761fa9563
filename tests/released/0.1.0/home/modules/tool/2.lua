help("These commands run in nvcr.io/fixture/released:1:\n  tool-exec tool-shell\nIt is pinned to nvcr.io/fixture/released@sha256:1320fb78929f2ee4cdc39e3bc6e8cf6a6a151eeba5f8d2a3f1ded862c858bf60")
whatis("Name: tool")
whatis("Version: 2")
whatis("Description: nvcr.io/fixture/released:1")
conflict("tool")
prepend_path("PATH", "/mnt/home/modules/.sifman/tool@2/bin")
-- Written by sifman, which leaves this file alone once it is edited. 63f2dc07dd80a750
