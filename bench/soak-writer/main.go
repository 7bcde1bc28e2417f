// The soak's second writer: bank transfers through client-go, the transaction client inside TiDB.
//
//	soak-writer PD[,PD...] TABLE_ID ACCOUNTS
//
// It runs one teller for each commit protocol until it is killed, and prints the name of a teller each time that
// the teller's commit is acknowledged.
package main

import (
	"context"
	"encoding/binary"
	"fmt"
	"log"
	"math/rand"
	"os"
	"strconv"
	"strings"
	"time"

	tikverr "github.com/tikv/client-go/v2/error"
	"github.com/tikv/client-go/v2/kv"
	"github.com/tikv/client-go/v2/txnkv"
	"github.com/tikv/client-go/v2/util/codec"
)

const (
	pause      = 250 * time.Millisecond
	timeout    = 30 * time.Second
	lockWaitMs = 1000
	// The ids of the table's columns after its key.
	balanceID, movesID, noteID = 2, 3, 4
)

type teller struct {
	name                               string
	pessimistic, asyncCommit, onePhase bool
}

var tellers = []teller{
	{name: "2PC"},
	{name: "async commit", asyncCommit: true},
	{name: "1PC", asyncCommit: true, onePhase: true},
	{name: "pessimistic 2PC", pessimistic: true},
	{name: "pessimistic 1PC", pessimistic: true, asyncCommit: true, onePhase: true},
}

func main() {
	if len(os.Args) != 4 {
		log.Fatal("usage: soak-writer PD[,PD...] TABLE_ID ACCOUNTS")
	}
	table, accounts := number(os.Args[2]), number(os.Args[3])
	client, err := txnkv.NewClient(strings.Split(os.Args[1], ","))
	if err != nil {
		log.Fatal(err)
	}
	for _, each := range tellers {
		go each.work(client, table, accounts)
	}
	select {}
}

func number(text string) int64 {
	value, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func (t teller) work(client *txnkv.Client, table, accounts int64) {
	for ; ; time.Sleep(pause) {
		// Neighbours mostly share a region, which a one-phase commit needs.
		low := rand.Int63n(accounts - 1)
		high := low + 1
		if rand.Intn(2) == 0 {
			high += rand.Int63n(accounts - high)
		}
		if err := t.transfer(client, recordKey(table, low), recordKey(table, high)); err == nil {
			fmt.Printf("committed: %s\n", t.name)
		} else if !tikverr.IsErrWriteConflict(err) {
			log.Printf("%s: %v", t.name, err)
		}
	}
}

func (t teller) transfer(client *txnkv.Client, from, to []byte) error {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	txn, err := client.Begin()
	if err != nil {
		return err
	}
	// It does nothing once a commit has been tried.
	defer txn.Rollback()
	txn.SetPessimistic(t.pessimistic)
	txn.SetEnableAsyncCommit(t.asyncCommit)
	txn.SetEnable1PC(t.onePhase)
	// Locking at the start timestamp fails if a row has changed since, so the reads below are of the latest rows.
	if t.pessimistic {
		if err := txn.LockKeys(ctx, kv.NewLockCtx(txn.StartTS(), lockWaitMs, time.Now()), from, to); err != nil {
			return err
		}
	}
	amount := rand.Int63n(100) - 50
	for _, key := range [][]byte{from, to} {
		row, err := txn.Get(ctx, key)
		if err != nil {
			return err
		}
		amount = -amount
		if err := txn.Set(key, encodeRow(cell(row, balanceID)+amount, cell(row, movesID)+1)); err != nil {
			return err
		}
	}
	return txn.Commit(ctx)
}

func recordKey(table, handle int64) []byte {
	return codec.EncodeInt(append(codec.EncodeInt([]byte("t"), table), "_r"...), handle)
}

// cell reads an integer from a row of format 2 that has the three columns, none of them NULL.
func cell(row []byte, id int) int64 {
	const offsets, cells = 9, 15
	end := func(id int) int {
		if id < balanceID {
			return cells
		}
		return cells + int(binary.LittleEndian.Uint16(row[offsets+2*(id-balanceID):]))
	}
	bytes := row[end(id-1):end(id)]
	value := int64(int8(bytes[len(bytes)-1]))
	for at := len(bytes) - 2; at >= 0; at-- {
		value = value<<8 | int64(bytes[at])
	}
	return value
}

// encodeRow gives half of the rows a note that is too long to travel inside a lock.
func encodeRow(balance, moves int64) []byte {
	note := strings.Repeat("g", 3+300*rand.Intn(2))
	row := []byte{128, 0, 3, 0, 0, 0, balanceID, movesID, noteID}
	for _, end := range []int{8, 16, 16 + len(note)} {
		row = binary.LittleEndian.AppendUint16(row, uint16(end))
	}
	row = binary.LittleEndian.AppendUint64(row, uint64(balance))
	row = binary.LittleEndian.AppendUint64(row, uint64(moves))
	return append(row, note...)
}
